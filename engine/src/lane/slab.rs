//! Claiming the memory in which a channel receives staged messages.

use super::{Lane, Machine};
use crate::Address;
use crate::arena::{self, IN_POOL, Mailboxes, POOL_UNIT};

/// A claimed slab.
#[derive(Clone, Copy, Debug)]
pub enum Slab {
    /// The pool's slab of this number.
    Pool(u32),
    Arena,
}

impl Lane {
    /// The word and the bits that stand for a slab of the pool.
    fn claim_bits(&self, number: u32) -> (Address, u64) {
        let units = self.seat.layout.slab_units();
        let first = u64::from(number * units);
        (self.pools.claims + first / 64 * 8, (u64::MAX >> (64 - units)) << (first % 64))
    }

    /// Takes a slab of the pool, or else the arena's own. On failure, returns the word to watch.
    ///
    /// A collective's channels get the arena's slab in order. The lowest unfinished channel thus
    /// has a slab on every rank, whatever other communicators hold.
    pub(super) fn claim_slab(&self, machine: &mut impl Machine) -> Result<Slab, Address> {
        let (seat, arena) = (&self.seat, self.seat.own().arena);
        let preferred =
            seat.rank.wrapping_mul(seat.layout.resources.channels).wrapping_add(self.channel);
        for number in
            (0..self.pools.slabs).map(|probe| preferred.wrapping_add(probe) % self.pools.slabs)
        {
            let (word, bits) = self.claim_bits(number);
            if machine.update(word, |held| if held & bits == 0 { held | bits } else { held }) & bits
                == 0
            {
                return Ok(Slab::Pool(number));
            }
        }
        let mut is_finished = |channel: u32| {
            machine.load(arena + arena::FINISHED_BITS + u64::from(channel / 64) * 8)
                >> (channel % 64)
                & 1
                == 1
        };
        if self.job.routine.mailboxes == Mailboxes::Collective
            && !(0..self.channel).all(&mut is_finished)
        {
            return Err(arena + arena::FINISHED_COUNT);
        }
        match machine.update(arena + arena::SLAB_LOCK, |_| 1) {
            0 => Ok(Slab::Arena),
            _ => Err(arena + arena::SLAB_LOCK),
        }
    }

    /// The slab as a greeting announces it.
    pub(super) fn slab_word(&self) -> u64 {
        match self.slab {
            Some(Slab::Pool(number)) => {
                IN_POOL | ((1 + u64::from(number * self.seat.layout.slab_units())) * POOL_UNIT)
            }
            _ => self.seat.layout.slab(),
        }
    }

    pub(super) fn release_slab(&mut self, machine: &mut impl Machine) {
        let (word, bits) = match self.slab.take() {
            Some(Slab::Pool(number)) => self.claim_bits(number),
            Some(Slab::Arena) => (self.seat.own().arena + arena::SLAB_LOCK, 1),
            None => return,
        };
        machine.update(word, |held| held & !bits);
    }

    /// Lets the next channel have the arena's slab. The last to finish clears the record.
    pub(super) fn mark_finished(&self, machine: &mut impl Machine) {
        let (arena, channels) = (self.seat.own().arena, self.plan().channels);
        let bits = |channel: u32| arena + arena::FINISHED_BITS + u64::from(channel / 64) * 8;
        machine.update(bits(self.channel), |done| done | 1 << (self.channel % 64));
        if machine.update(arena + arena::FINISHED_COUNT, |count| count + 1) + 1
            == u64::from(channels)
        {
            for word in (0..channels).step_by(64).map(bits).chain([arena + arena::FINISHED_COUNT]) {
                machine.update(word, |_| 0);
            }
        }
    }
}
