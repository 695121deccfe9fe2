//! Keeping the running channel's progress record.

use super::{Lane, Machine, Wait};
use crate::Address;
use crate::progress::{self, Awaited, wait_word};

impl Lane {
    /// `None` in a communicator of one rank.
    fn record(&self) -> Option<Address> {
        let layout = &self.seat.layout;
        let row = layout.first_row(self.job.routine.mailboxes) + self.channel;
        (!self.seat.peers.is_empty()).then(|| self.seat.own().arena + layout.record(row))
    }

    fn note(&self, machine: &mut impl Machine, field: u64, word: u64) {
        self.record().into_iter().for_each(|record| machine.store(record + field, word));
    }

    fn show_wait(&mut self, machine: &mut impl Machine, word: u64) {
        if std::mem::replace(&mut self.noted_wait, word) != word {
            self.note(machine, progress::WAIT, word);
        }
    }

    pub(super) fn note_opening(&self, machine: &mut impl Machine) {
        self.note(machine, progress::TILES, 0);
        self.note_operation(machine);
    }

    /// A launch's sends share their records, as do its receives, so one that lasts says so again.
    pub(super) fn note_long_wait(&mut self, machine: &mut impl Machine, wait: Wait) {
        self.noted_wait = 0;
        self.note_operation(machine);
        self.note_wait(machine, wait);
    }

    fn note_operation(&self, machine: &mut impl Machine) {
        let [kind, count] = self.job.routine.operation.signature();
        self.note(machine, progress::TAG, self.tag);
        self.note(machine, progress::SIGNATURE + 8, count);
        self.note(machine, progress::SIGNATURE, kind);
    }

    pub(super) fn note_move(&mut self, machine: &mut impl Machine) {
        let (done, all) = self.cursor.tiles();
        self.show_wait(machine, 0);
        if all > 1 {
            self.note(machine, progress::TILES, done << 32 | all);
        }
    }

    /// A failed lane's record keeps the wait in which it failed.
    pub(super) fn note_wait(&mut self, machine: &mut impl Machine, wait: Wait) {
        if wait.awaited != Awaited::Departure {
            self.show_wait(machine, wait_word(wait.awaited, wait.peer));
        }
    }

    pub(super) fn note_closing(&mut self, machine: &mut impl Machine) {
        let Some(record) = self.record() else { return };
        // At least a byte, so that a barrier counts as progress.
        let share = (self.plan().tiling.end / u64::from(self.plan().channels)).max(1);
        let moved = machine.load(record + progress::MOVED).wrapping_add(share);
        self.show_wait(machine, 0);
        self.note(machine, progress::MOVED, moved);
        self.note(machine, progress::SIGNATURE, 0);
    }
}
