//! Claiming the scratch buffer in which a channel receives staged messages.

use ringwright_types::Address;

use super::{ChannelExecutor, Scratch, SyncMemory, Wait};
use crate::protocol::layout::{
    FINISHED_BITS, FINISHED_COUNT, IN_POOL, POOL_UNIT, PadSet, SCRATCH_LOCK, SEND_SLOTS_LOCK,
};
use crate::protocol::progress::Awaited;

impl ChannelExecutor {
    /// The word and the bits that stand for one of the pool's scratch buffers.
    fn claim_bits(&self, index: u32) -> (Address, u64) {
        let units = self.dev_comm.layout.scratch_units();
        let first_unit = u64::from(index * units);
        let word = self.pools.claims + first_unit / 64 * 8;
        let bits = (u64::MAX >> (64 - units)) << (first_unit % 64);
        (word, bits)
    }

    fn finished_bits_word(&self, channel: u32) -> Address {
        self.own_buffer() + FINISHED_BITS + u64::from(channel / 64) * 8
    }

    /// Takes a scratch buffer of the pool, or else the comm buffer's own.
    ///
    /// A collective's channels get the comm buffer's in order. The lowest unfinished channel thus
    /// has scratch on every rank, whatever other communicators hold.
    pub(super) fn acquire_scratch(&self, memory: &mut impl SyncMemory) -> Result<Scratch, Wait> {
        if let Some(index) = self.claim_from_pool(memory) {
            return Ok(Scratch::Pool(index));
        }
        let wait_for = |offset| Wait {
            address: self.own_buffer() + offset,
            peer: self.dev_comm.rank,
            awaited: Awaited::Scratch,
        };
        let is_finished =
            |channel| memory.load(self.finished_bits_word(channel)) >> (channel % 64) & 1 == 1;
        if self.pad_set() == PadSet::Collective && !(0..self.channel).all(is_finished) {
            return Err(wait_for(FINISHED_COUNT));
        }
        if memory.update(self.own_buffer() + SCRATCH_LOCK, |_| 1) != 0 {
            return Err(wait_for(SCRATCH_LOCK));
        }
        Ok(Scratch::CommBuffer)
    }

    /// The holder of the comm buffer's send slots has its receiver's handshake, and so will finish.
    pub(super) fn acquire_send_slots(&self, memory: &mut impl SyncMemory) -> Result<Scratch, Wait> {
        if let Some(index) = self.claim_from_pool(memory) {
            return Ok(Scratch::Pool(index));
        }
        let address = self.own_buffer() + SEND_SLOTS_LOCK;
        if memory.update(address, |_| 1) != 0 {
            return Err(Wait { address, peer: self.dev_comm.rank, awaited: Awaited::Scratch });
        }
        Ok(Scratch::SendSlots)
    }

    fn claim_from_pool(&self, memory: &mut impl SyncMemory) -> Option<u32> {
        // Each rank's channels start at a place of their own, so that they seldom collide.
        let channels = self.dev_comm.layout.resources.channels;
        let preferred = self.dev_comm.rank.wrapping_mul(channels).wrapping_add(self.channel);
        let count = self.pools.scratch_count;
        (0..count).map(|attempt| preferred.wrapping_add(attempt) % count).find(|&index| {
            let (word, bits) = self.claim_bits(index);
            let earlier =
                memory.update(word, |held| if held & bits == 0 { held | bits } else { held });
            earlier & bits == 0
        })
    }

    /// The scratch buffer as a handshake names it.
    pub(super) fn scratch_word(&self) -> u64 {
        let layout = &self.dev_comm.layout;
        match self.scratch {
            // The pool's first unit holds the claim bits.
            Some(Scratch::Pool(index)) => {
                IN_POOL | ((1 + u64::from(index * layout.scratch_units())) * POOL_UNIT)
            }
            Some(Scratch::CommBuffer | Scratch::SendSlots) | None => layout.scratch(),
        }
    }

    pub(super) fn release_scratch(&mut self, memory: &mut impl SyncMemory) {
        let (word, bits) = match self.scratch.take() {
            Some(Scratch::Pool(index)) => self.claim_bits(index),
            Some(Scratch::CommBuffer) => (self.own_buffer() + SCRATCH_LOCK, 1),
            Some(Scratch::SendSlots) => (self.own_buffer() + SEND_SLOTS_LOCK, 1),
            None => return,
        };
        memory.update(word, |held| held & !bits);
    }

    /// Lets the next channel have the comm buffer's scratch. The last to finish clears the marks.
    pub(super) fn mark_finished(&self, memory: &mut impl SyncMemory) {
        let count_word = self.own_buffer() + FINISHED_COUNT;
        let channels = self.plan().channels;
        memory
            .update(self.finished_bits_word(self.channel), |bits| bits | 1 << (self.channel % 64));
        let finished = memory.update(count_word, |count| count + 1) + 1;
        if finished == u64::from(channels) {
            for channel in (0..channels).step_by(64) {
                memory.update(self.finished_bits_word(channel), |_| 0);
            }
            memory.update(count_word, |_| 0);
        }
    }
}
