//! Keeping the running channel's progress record.

use ringwright_types::Address;

use super::{ChannelExecutor, SyncMemory, Wait};
use crate::protocol::progress::{self, Awaited};

impl ChannelExecutor {
    /// A communicator of one rank has no records.
    fn record_address(&self) -> Option<Address> {
        if self.dev_comm.peers.is_empty() {
            return None;
        }
        let layout = &self.dev_comm.layout;
        Some(self.own_buffer() + layout.record(self.own_row()))
    }

    fn set_field(&self, memory: &mut impl SyncMemory, field: u64, word: u64) {
        if let Some(record) = self.record_address() {
            memory.store(record + field, word);
        }
    }

    fn set_wait(&mut self, memory: &mut impl SyncMemory, word: u64) {
        if self.recorded_wait != word {
            self.recorded_wait = word;
            self.set_field(memory, progress::WAIT, word);
        }
    }

    fn set_operation(&self, memory: &mut impl SyncMemory) {
        let [kind, count] = self.work.execution_plan.operation.signature();
        self.set_field(memory, progress::TAG, self.tag);
        self.set_field(memory, progress::SIGNATURE + 8, count);
        self.set_field(memory, progress::SIGNATURE, kind);
    }

    pub(super) fn record_opening(&self, memory: &mut impl SyncMemory) {
        self.set_field(memory, progress::CHUNKS, 0);
        self.set_operation(memory);
    }

    pub(super) fn record_progress(&mut self, memory: &mut impl SyncMemory) {
        let (done, all) = self.cursor.chunks();
        self.set_wait(memory, 0);
        if all > 1 {
            self.set_field(memory, progress::CHUNKS, progress::chunks_word(done, all));
        }
    }

    /// A failed channel's record keeps the wait in which it failed.
    pub(super) fn record_wait(&mut self, memory: &mut impl SyncMemory, wait: Wait) {
        if wait.awaited != Awaited::Quiesce {
            self.set_wait(memory, progress::wait_word(wait.awaited, wait.peer));
        }
    }

    /// A batch's sends share their records, as do its receives. One that waits for long therefore
    /// writes all of its record again.
    pub(super) fn record_long_wait(&mut self, memory: &mut impl SyncMemory, wait: Wait) {
        self.recorded_wait = 0;
        self.set_operation(memory);
        self.record_wait(memory, wait);
    }

    pub(super) fn record_closing(&mut self, memory: &mut impl SyncMemory) {
        let Some(record) = self.record_address() else { return };
        // It is at least a byte, so that a barrier counts as progress.
        let share = (self.plan().chunking.end / u64::from(self.plan().channels)).max(1);
        let moved = memory.load(record + progress::MOVED).wrapping_add(share);
        self.set_wait(memory, 0);
        self.set_field(memory, progress::MOVED, moved);
        self.set_field(memory, progress::SIGNATURE, 0);
    }
}
