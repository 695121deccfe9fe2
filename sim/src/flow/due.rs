//! The executors that are ready to step, by time and then by number.
//!
//! In a large ring thousands are due at each instant. Sorting those once, and taking them in order,
//! touches far less memory than one heap of them all.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::Time;

/// A longer list is not reused, since it would mostly hold a few.
const MOST_KEPT: usize = 64;

#[derive(Default)]
pub struct Due {
    /// The bits of each time at which some are due, apart from `now`.
    times: BinaryHeap<Reverse<u64>>,
    later: FxHashMap<u64, Vec<u32>>,
    now: Option<u64>,
    /// Those that were due when `now` came, last first.
    present: Vec<u32>,
    /// Those that have become due at `now` since then.
    added: BinaryHeap<Reverse<u32>>,
    spare: Vec<Vec<u32>>,
}

impl Due {
    /// `time` is not before that of the last one taken.
    pub fn push(&mut self, time: Time, executor: u32) {
        let time = time.to_bits();
        if self.now == Some(time) {
            return self.added.push(Reverse(executor));
        }
        match self.later.entry(time) {
            Entry::Occupied(known) => known.into_mut().push(executor),
            Entry::Vacant(new) => {
                new.insert(self.spare.pop().unwrap_or_default()).push(executor);
                self.times.push(Reverse(time));
            }
        }
    }

    pub fn pop(&mut self) -> Option<u32> {
        if self.present.is_empty() && self.added.is_empty() {
            let Reverse(time) = self.times.pop()?;
            let mut next = self.later.remove(&time)?;
            next.sort_unstable_by_key(|&executor| Reverse(executor));
            let emptied = std::mem::replace(&mut self.present, next);
            self.spare.extend((emptied.capacity() <= MOST_KEPT).then_some(emptied));
            self.now = Some(time);
        }
        match self.added.peek() {
            Some(Reverse(added)) if self.present.last().is_none_or(|first| added < first) => {
                self.added.pop().map(|Reverse(executor)| executor)
            }
            _ => self.present.pop(),
        }
    }
}
