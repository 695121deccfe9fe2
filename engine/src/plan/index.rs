//! Expressions of loop indices, which keep a plan's size independent of the rank count.

use ringwright_types::Rank;

/// How an [`Index`] turns its level `x` into a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `base + x`
    Linear,
    /// `base + 2^x`
    Power,
    /// `base` with bit `x` flipped.
    Flip,
    /// `base` rounded down to a multiple of `2^x`.
    Half,
    /// `base` with bit `x` flipped, rounded down to a multiple of `2^x`.
    OtherHalf,
    /// The rank at position `base + x` of the plan's order.
    Ordered,
    /// The peer of a send or receive, which is not part of the plan.
    Partner,
}

/// What a channel's indices depend on, besides its loops.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// The channel's number within its group.
    pub channel: u32,
    pub partner: Rank,
}

/// A function of the level
/// `x = (start + per_round·round + per_member·member + per_channel·channel) mod modulus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    pub form: Form,
    pub base: u32,
    pub start: u32,
    pub per_round: i16,
    pub per_member: i16,
    pub per_channel: u16,
    /// 0 for none.
    pub modulus: u32,
}

impl Index {
    pub const ZERO: Self = Self::constant(0);
    pub const PARTNER: Self = Self { form: Form::Partner, ..Self::ZERO };

    pub const fn constant(value: u32) -> Self {
        Self {
            form: Form::Linear,
            base: value,
            start: 0,
            per_round: 0,
            per_member: 0,
            per_channel: 0,
            modulus: 0,
        }
    }

    /// `first`, plus one for each member.
    pub const fn members_from(first: u32) -> Self {
        Self { per_member: 1, ..Self::constant(first) }
    }

    /// `(start + per_round·round) mod modulus`
    pub fn cycle(start: i64, per_round: i32, modulus: u32) -> Self {
        let start = start.rem_euclid(modulus.into()) as u32;
        let per_round = i16::try_from(per_round).expect("strides are bounded by the fan limit");
        Self { start, per_round, modulus, ..Self::ZERO }
    }

    /// The same index, plus one for each member.
    pub const fn across_members(self) -> Self {
        Self { per_member: 1, ..self }
    }

    /// The value in a group's first channel. [`Plan::evaluate`](super::Plan::evaluate) serves any
    /// channel, and also looks a position up.
    pub fn at(&self, round: u32, member: u32, partner: Rank) -> u32 {
        let mut level = i64::from(self.start)
            + i64::from(self.per_round) * i64::from(round)
            + i64::from(self.per_member) * i64::from(member);
        if self.modulus != 0 {
            level = level.rem_euclid(self.modulus.into());
        }
        let level = level as u32;
        match self.form {
            Form::Linear | Form::Ordered => self.base + level,
            Form::Power => self.base + (1 << level),
            Form::Flip => self.base ^ (1 << level),
            Form::Half => self.base >> level << level,
            Form::OtherHalf => (self.base >> level ^ 1) << level,
            Form::Partner => partner,
        }
    }
}

/// `count` ranks, one for each member. In a message, members that name the same rank are adjacent
/// parts of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peers {
    pub rank: Index,
    pub count: u32,
}

impl Peers {
    pub const PARTNER: Self = Self { rank: Index::PARTNER, count: 1 };

    pub const fn one(rank: Rank) -> Self {
        Self { rank: Index::constant(rank), count: 1 }
    }

    /// `parts` of one message to or from `rank`.
    pub const fn joined(rank: Index, parts: u32) -> Self {
        Self { rank, count: parts }
    }

    pub const fn is_joined(&self) -> bool {
        self.rank.per_member == 0
    }

    pub const fn range(first: Rank, count: u32) -> Self {
        Self { rank: Index::members_from(first), count }
    }

    /// It is for algorithms, whose peers are not yet looked up in an order.
    pub fn contains(&self, rank: Rank) -> bool {
        if self.rank == Index::members_from(self.rank.base) {
            return rank.wrapping_sub(self.rank.base) < self.count;
        }
        (0..self.count).any(|member| self.rank.at(0, member, 0) == rank)
    }
}
