//! Who holds a device's memory, why it ran out, and when it would.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringwright_engine::memory::ledger::{Ledger, Owner};
use ringwright_engine::protocol::MemoryKind;
use ringwright_runner::{DeviceState, Record};
use ringwright_types::units::Bytes;
use serde::Serialize;

use crate::Failure;

/// The device with the least headroom, or the one that ran out.
#[derive(Clone, Debug, Serialize)]
pub struct Memory {
    pub device: u32,
    pub peak_bytes: u64,
    pub library_peak_bytes: u64,
    pub capacity_bytes: u64,
    pub headroom_bytes: u64,
    /// Who held what at the peak.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    /// `driver`, `user`, `shared` or `communicator`.
    pub kind: &'static str,
    pub name: String,
    pub purpose: String,
    /// Host memory counts towards no total.
    pub on_host: bool,
    pub leaked: bool,
    /// The line that made a leaked communicator; otherwise 0.
    pub line: u32,
    pub allocations: u64,
    pub bytes: u64,
}

impl Holder {
    pub(super) fn label(&self) -> String {
        match (self.kind, self.leaked) {
            ("communicator", true) => {
                format!("group {}, leaked from line {}", self.name, self.line)
            }
            ("communicator", false) => format!("group {}", self.name),
            _ => self.name.clone(),
        }
    }
}

impl Memory {
    pub(super) fn new(number: u32, device: &DeviceState, records: &[Record]) -> Self {
        let communicators =
            device.ranks.iter().flat_map(|&rank| &records[rank as usize].communicators);
        let leaks: BTreeMap<_, _> = communicators
            .filter(|each| each.leaked)
            .map(|each| (each.id, each.group.line))
            .collect();
        let mut held = BTreeMap::new();
        if device.driver_bytes > 0 {
            let driver = (0, "driver", "driver".into(), None, "context".into(), false);
            held.insert(driver, (1, device.driver_bytes));
        }
        let entries = device.ledgers.iter().flat_map(|each| each.read(Ledger::entries_at_peak));
        for entry in entries.filter(|entry| entry.bytes > 0) {
            let (order, kind, name, leak): (_, _, Arc<str>, _) = match entry.owner {
                Owner::User => (1, "user", "user".into(), None),
                Owner::Shared => (2, "shared", "shared".into(), None),
                Owner::Communicator(comm) => {
                    (3, "communicator", comm.name.clone(), leaks.get(&comm.id))
                }
            };
            let purpose = Arc::<str>::from(entry.purpose);
            let key = (order, kind, name, leak, purpose, entry.kind == MemoryKind::Host);
            let (allocations, bytes) = held.entry(key).or_insert((0, 0));
            *allocations += entry.count;
            *bytes += entry.bytes;
        }
        let holders =
            held.into_iter().map(|((_, kind, name, leak, purpose, on_host), sums)| Holder {
                kind,
                name: name.to_string(),
                purpose: purpose.to_string(),
                on_host,
                leaked: leak.is_some(),
                line: leak.copied().unwrap_or(0),
                allocations: sums.0,
                bytes: sums.1,
            });
        Self {
            device: number,
            peak_bytes: device.peak(),
            library_peak_bytes: device.library_peak(),
            capacity_bytes: device.capacity,
            headroom_bytes: device.headroom(),
            holders: holders.collect(),
        }
    }

    /// Adds to a failed allocation what it was for, who is in its way, and what would help.
    pub(super) fn explain(&self, device: &DeviceState, failure: &mut Failure) {
        let refused =
            device.ledgers.iter().find_map(|each| each.read(|ledger| ledger.refused.clone()));
        if let Some(entry) = &refused
            && entry.owner != Owner::User
        {
            failure.cause += &format!("; it was for the {}", entry.purpose);
        }
        let on_device = || self.holders.iter().filter(|holder| !holder.on_host);
        let Some(largest) = on_device().max_by_key(|holder| holder.bytes) else { return };
        failure.cause += &format!(
            ". The largest holder is {}: {} of {} in {} block{}",
            largest.label(),
            Bytes(largest.bytes),
            largest.purpose,
            largest.allocations,
            if largest.allocations == 1 { "" } else { "s" }
        );
        let of_library = on_device().filter(|holder| holder.kind == "communicator");
        let purpose = of_library.max_by_key(|holder| holder.bytes).map(|holder| &*holder.purpose);
        // The program's own request may lack more than all that the library holds.
        let is_hopeless = refused.as_ref().is_some_and(|entry| {
            entry.owner == Owner::User
                && entry.bytes > self.headroom_bytes + self.library_peak_bytes
        });
        let is_late =
            refused.is_some_and(|entry| entry.owner != Owner::User) && largest.kind == "user";
        let mut remedies = Vec::new();
        if on_device().any(|holder| holder.leaked) {
            remedies.push("Destroy groups when you are done with them.");
        }
        if !is_hopeless {
            remedies.extend(purpose.and_then(remedies_for));
        }
        if is_late {
            remedies.push("Use every group once before the model's memory peaks, and size the model to what is left.");
        }
        remedies.push("Allocate less, or use GPUs with more memory.");
        failure.remedies.extend(remedies.into_iter().map(String::from));
    }
}

/// What shrinks a vendor library's memory for a purpose.
fn remedies_for(purpose: &str) -> Option<&'static str> {
    Some(match purpose {
        "reduce-scatter scratch" => "Use oneCCL 2021.13 or later, which reuses one scratch buffer.",
        "captured launches" => "Use NCCL 2.22 or later, or set NCCL_CUMEM_ENABLE=0.",
        "send/recv connections" | "network send pool" | "network receive pool" => {
            "Lower NCCL_MAX_P2P_NCHANNELS."
        }
        "NVLS buffers" => "Set NCCL_NVLS_ENABLE=0.",
        "ring connections" | "tree connections" | "channel metadata" => "Lower NCCL_MAX_NCHANNELS.",
        _ => return None,
    })
}
