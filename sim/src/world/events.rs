//! The event queue. Events of the same time keep the order in which they were scheduled.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use ringwright_types::Address;

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// Returns a token to whoever drives the simulation.
    Host(u64),
    /// The stream may start its next command.
    Start(usize),
    /// The stream's command is over.
    Finish(usize),
    Resume(usize),
    /// The executor's moves queue for their links.
    Serve(usize),
    /// An executor or a flow of the stream's launch is over.
    PartFinished(usize),
    Rebalance,
    FlowEnds(u64),
    /// The outage of this number begins.
    LinkDown(usize),
    /// A NIC has run out of retries.
    GiveUp,
    /// A proxy signals a semaphore, unless a later signal has overtaken this one.
    Signal {
        address: Address,
        word: u64,
    },
    /// Words reach a peer's signal pad.
    Arrive {
        address: Address,
        words: [u64; 4],
        count: u8,
    },
}

/// The bits of its time, which sort as times do, and its place among the events of that time.
type Scheduled = (u64, u64, Event);

#[derive(Default)]
pub struct Events {
    /// Those that came in order. Most of a large job's do, and so need no place in the heap.
    in_order: VecDeque<Scheduled>,
    heap: BinaryHeap<Reverse<Scheduled>>,
    scheduled: u64,
}

impl Events {
    pub fn schedule(&mut self, at: Time, event: Event) {
        self.scheduled += 1;
        let scheduled = (at.to_bits(), self.scheduled, event);
        if self.in_order.back().is_none_or(|last| last.0 <= scheduled.0) {
            self.in_order.push_back(scheduled);
        } else {
            self.heap.push(Reverse(scheduled));
        }
    }

    /// After all other events of that time, by rank and channel, as flow fidelity breaks ties.
    pub fn schedule_last(&mut self, at: Time, (rank, channel): (u32, u32), event: Event) {
        let order = 1 << 63 | u64::from(rank) << 32 | u64::from(channel);
        self.heap.push(Reverse((at.to_bits(), order, event)));
    }

    fn next(&self) -> Option<&Scheduled> {
        self.in_order.front().into_iter().chain(self.heap.peek().map(|next| &next.0)).min()
    }

    pub fn next_time(&self) -> Option<Time> {
        self.next().map(|next| Time::from_bits(next.0))
    }

    pub fn pop(&mut self) -> Option<(Time, Event)> {
        let next = *self.next()?;
        if self.in_order.pop_front_if(|first| *first == next).is_none() {
            self.heap.pop();
        }
        Some((Time::from_bits(next.0), next.2))
    }
}
