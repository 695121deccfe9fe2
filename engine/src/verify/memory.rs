//! Symbolic memory: what each range of bytes holds, and who touched it when.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ringwright_types::Rank;

/// The contents of a range, as a reduction of the ranks' inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// The byte at `x` comes from offset `x + shift` of each contributor's input.
    pub shift: i64,
    /// Sorted, with a rank twice if it was reduced in twice.
    pub contributors: Vec<Rank>,
    /// Equal for reduces that differ only by swapping the two operands of an operation.
    pub order: u64,
    pub completions: u32,
}

impl Value {
    pub fn input_of(rank: Rank, shift: i64) -> Self {
        Self { shift, contributors: vec![rank], order: hash(rank), completions: 0 }
    }

    /// Reduces values whose shifts are all relative to the same point.
    pub fn fold(values: Vec<Self>) -> Result<Self, &'static str> {
        let stored = values.len() > 1;
        let mut values = values.into_iter();
        let mut total = values.next().ok_or("has a step with no source")?;
        for value in values {
            if value.shift != total.shift {
                return Err("folds elements from different offsets");
            }
            if value.completions + total.completions > 0 {
                return Err("folds a result that was already completed");
            }
            total.contributors.extend(value.contributors);
            total.order = hash((total.order.min(value.order), total.order.max(value.order)));
        }
        total.contributors.sort_unstable();
        // Storing rounds, so where a reduction is cut into ops is shard of its order.
        total.order = if stored { hash(total.order) } else { total.order };
        Ok(total)
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One reduce-copy of one op of one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub thread: usize,
    pub step: u32,
    pub move_number: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub value: Option<Value>,
    pub write: Option<Access>,
    pub reads: Vec<Access>,
}

/// Segments by their start; each reaches to the next.
pub struct Memory {
    segments: BTreeMap<u64, Segment>,
}

impl Memory {
    pub fn new() -> Self {
        Self { segments: BTreeMap::from([(0, Segment::default())]) }
    }

    /// The segments that make up exactly `range`, with their starts.
    pub fn cut(&mut self, range: Range<u64>) -> impl Iterator<Item = (u64, &mut Segment)> {
        for at in [range.start, range.end] {
            if let Some((&start, segment)) = self.segments.range(..=at).next_back()
                && start != at
            {
                self.segments.insert(at, segment.clone());
            }
        }
        self.segments.range_mut(range).map(|(&start, segment)| (start, segment))
    }

    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.segments.values().flat_map(|segment| segment.write.iter().chain(&segment.reads))
    }
}
