//! A device's memory at the end of a run.

use std::sync::Arc;

use ringwright_engine::comm::Context;
use ringwright_engine::memory::ledger::Ledger;
use ringwright_types::Rank;
use ringwright_types::units::Bytes;

use crate::rank::Record;

/// A process's ledger for a device: this process's own, or a copy of another's.
pub enum LedgerRef {
    Live(Arc<Context>),
    Copied(Box<Ledger>),
}

impl LedgerRef {
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        match self {
            Self::Live(context) => context.memory.read_ledger(read),
            Self::Copied(ledger) => read(ledger),
        }
    }
}

pub struct DeviceState {
    pub ranks: Vec<Rank>,
    pub ledgers: Vec<LedgerRef>,
    pub capacity: u64,
    pub driver_bytes: u64,
    /// What the ledgers held when the workload ended.
    pub held: u64,
}

impl DeviceState {
    pub fn new(
        ranks: Vec<Rank>,
        ledgers: Vec<LedgerRef>,
        capacity: u64,
        driver_bytes: u64,
    ) -> Self {
        let held = ledgers.iter().map(|each| each.read(Ledger::totals).all).sum();
        Self { ranks, ledgers, capacity, driver_bytes, held }
    }

    pub fn peak(&self) -> u64 {
        let peaks = self.ledgers.iter().map(|each| each.read(Ledger::totals).all_peak);
        self.driver_bytes + peaks.sum::<u64>()
    }

    pub fn library_peak(&self) -> u64 {
        self.ledgers.iter().map(|each| each.read(Ledger::totals).library_peak).sum()
    }

    pub fn headroom(&self) -> u64 {
        self.capacity.saturating_sub(self.peak())
    }

    /// When a loop that kept growing would run out of memory, if it went on.
    pub fn projection(&self, records: &[Record]) -> Option<(u64, String)> {
        let (rank, growth) =
            self.ranks.iter().find_map(|&rank| Some((rank, records[rank as usize].growth?)))?;
        let sharers = self.ledgers.len() as u64;
        let each = (growth.bytes - growth.bytes_before).div_ceil(growth.passes) * sharers;
        let iteration = growth.last_pass + self.headroom() / each + 1;
        let warning = format!(
            "rank {rank}'s memory grows by {} with each iteration, and would run out in iteration {iteration}",
            Bytes(each)
        );
        (self.held >= growth.bytes * sharers).then_some((iteration, warning))
    }
}
