//! The memory that the library has held for a job's ranks.

use std::collections::HashMap;
use std::fmt;

use ringwright_telemetry::trace::Event;
use ringwright_text::table::{left, right};
use ringwright_text::{SCHEMA, Table, printable};
use ringwright_types::Rank;
use ringwright_types::units::Bytes;
use serde::Serialize;

use super::CallLogs;

#[derive(Serialize)]
pub struct MemoryReport {
    schema: u32,
    /// The rank for which the library has held the most.
    memory: Usage,
    /// That rank's communicators.
    communicators: Vec<Communicator>,
    ranks: Vec<Usage>,
}

#[derive(Clone, Default, Serialize)]
struct Usage {
    rank: Rank,
    device: String,
    library_peak_bytes: u64,
    communicators_made: usize,
    communicators_leaked: usize,
}

#[derive(Serialize)]
struct Communicator {
    name: String,
    ranks: usize,
    bytes: u64,
    /// Whether the process ended without destroying it.
    leaked: bool,
    transport: String,
}

impl CallLogs {
    fn usage(&self, rank: Rank) -> (Usage, Vec<Communicator>) {
        let mut usage = Usage { rank, ..Usage::default() };
        let mut all = Vec::new();
        let mut alive = HashMap::new();
        for line in self.lines_of(rank) {
            match &line.event {
                Event::Joined(joined) => {
                    usage.device.clone_from(&joined.device);
                    usage.library_peak_bytes = usage.library_peak_bytes.max(joined.library_bytes);
                    alive.insert(&line.group, all.len());
                    let name = joined.name.clone();
                    let transport = joined.transport.clone();
                    let ranks = joined.members.len();
                    let bytes = joined.bytes;
                    all.push(Communicator { name, ranks, bytes, leaked: true, transport });
                }
                Event::Left => {
                    if let Some(at) = alive.remove(&line.group) {
                        all[at].leaked = false;
                    }
                }
                Event::Memory { bytes, library_bytes } => {
                    usage.library_peak_bytes = usage.library_peak_bytes.max(*library_bytes);
                    if let Some(&at) = alive.get(&line.group) {
                        all[at].bytes = all[at].bytes.max(*bytes);
                    }
                }
                Event::Called { .. } => {}
            }
        }
        (Usage { communicators_made: all.len(), communicators_leaked: alive.len(), ..usage }, all)
    }

    pub fn memory(&self) -> Option<MemoryReport> {
        let ranks: Vec<_> = self.ranks.keys().map(|&rank| self.usage(rank).0).collect();
        let fullest = ranks.iter().rev().max_by_key(|usage| usage.library_peak_bytes)?;
        let (memory, communicators) = self.usage(fullest.rank);
        Some(MemoryReport { schema: SCHEMA, memory, communicators, ranks })
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([
            right("rank"),
            left("device"),
            right("library peak"),
            right("communicators"),
            right("never destroyed"),
        ]);
        for each in &self.ranks {
            let device = printable(&each.device);
            let peak = Bytes(each.library_peak_bytes);
            table.row(&[
                &each.rank,
                &device,
                &peak,
                &each.communicators_made,
                &each.communicators_leaked,
            ]);
        }
        writeln!(f, "Memory of communicators and pools\n{table}")?;
        let mut table = Table::new([
            left("name"),
            right("ranks"),
            right("memory"),
            left("transport"),
            left(""),
        ]);
        for Communicator { name, ranks, bytes, leaked, transport } in &self.communicators {
            let end = if *leaked { "never destroyed" } else { "" };
            table.row(&[&printable(name), ranks, &Bytes(*bytes), &printable(transport), &end]);
        }
        write!(f, "Communicators of rank {}\n{table}", self.memory.rank)
    }
}
