//! Where a split puts each rank.

use std::collections::BTreeMap;

use ringwright_types::Rank;
use serde::{Deserialize, Serialize};

/// One rank's arguments to a split. Without a colour, the rank joins no child.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SplitChoice {
    pub colour: Option<u32>,
    pub key: i64,
}

/// The communicators that a split makes.
pub(super) struct SplitResult {
    /// For each colour, the parent's ranks in their new order.
    children: BTreeMap<u32, Vec<Rank>>,
    /// For each of the parent's ranks, its colour and its new rank.
    members: Vec<Option<(u32, Rank)>>,
}

/// One rank's place in a split's result.
pub(super) struct SplitChild<'a> {
    pub colour: u32,
    pub rank: Rank,
    /// The parent's number for each rank of the child.
    pub parent_ranks: &'a [Rank],
}

impl SplitResult {
    /// `choices` has one for each of the parent's ranks.
    pub fn new(choices: Vec<SplitChoice>) -> Self {
        let mut children = BTreeMap::<u32, Vec<Rank>>::new();
        for (parent_rank, choice) in (0..).zip(&choices) {
            if let Some(colour) = choice.colour {
                children.entry(colour).or_default().push(parent_rank);
            }
        }
        let mut members = vec![None; choices.len()];
        for (&colour, parent_ranks) in &mut children {
            // The sort is stable, so ranks with equal keys keep their order.
            parent_ranks.sort_by_key(|&parent_rank| choices[parent_rank as usize].key);
            for (rank, &parent_rank) in (0..).zip(&*parent_ranks) {
                members[parent_rank as usize] = Some((colour, rank));
            }
        }
        Self { children, members }
    }

    pub fn child_of(&self, parent_rank: Rank) -> Option<SplitChild<'_>> {
        let (colour, rank) = self.members[parent_rank as usize]?;
        Some(SplitChild { colour, rank, parent_ranks: &self.children[&colour] })
    }
}
