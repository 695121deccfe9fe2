//! Who holds a device's memory, and for what.

use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// The program's own buffers. They are listed, but not held against the library's budget.
    User,
    /// Memory that the device's communicators share.
    Shared,
    Communicator {
        id: u128,
        name: Arc<str>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub owner: Owner,
    pub purpose: Arc<str>,
    pub bytes: u64,
}

/// Bytes held now and at the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub library: u64,
    pub library_peak: u64,
    pub all: u64,
    pub all_peak: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    entries: BTreeMap<u64, Entry>,
    next_number: u64,
    totals: Totals,
}

impl Ledger {
    /// Records an allocation and returns the number by which to release it.
    pub fn record(&mut self, entry: Entry) -> u64 {
        let totals = &mut self.totals;
        totals.all += entry.bytes;
        totals.library += if entry.owner == Owner::User { 0 } else { entry.bytes };
        totals.all_peak = totals.all_peak.max(totals.all);
        totals.library_peak = totals.library_peak.max(totals.library);
        self.next_number += 1;
        self.entries.insert(self.next_number, entry);
        self.next_number
    }

    pub fn release(&mut self, number: u64) {
        if let Some(entry) = self.entries.remove(&number) {
            self.totals.all -= entry.bytes;
            self.totals.library -= if entry.owner == Owner::User { 0 } else { entry.bytes };
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Live allocations, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }
}
