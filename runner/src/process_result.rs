//! Each process's result of a real run, and their combination.

use std::collections::BTreeMap;

use ringwright_engine::memory::ledger::Ledger;
use ringwright_runtime::Device;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_types::{Error, Rank, Result};
use ringwright_workloads::{Position, Workload};
use serde::{Deserialize, Serialize};

use crate::device_state::LedgerRef;
use crate::rank::{Fault, Record, SiteRecord};
use crate::{DeviceState, RunResult};

#[derive(Default, Serialize, Deserialize)]
pub struct ProcessResult {
    /// The records of the process's ranks, in order.
    pub records: Vec<Record>,
    pub devices: Vec<DeviceLedger>,
    pub last: Option<Snapshot>,
    pub first_failure: Option<Rank>,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceLedger {
    /// The ids of the node and of the device.
    id: (u64, u128),
    name: String,
    capacity: u64,
    ranks: Vec<Rank>,
    ledger: Ledger,
}

impl DeviceLedger {
    pub fn read((device, ranks): (&Device, Vec<Rank>)) -> Result<Self> {
        let context = device.context();
        let name = device.name().into();
        let id = (context.location.node, context.location.device);
        let ledger = context.memory.read_ledger(Ledger::clone);
        Ok(Self { id, name, capacity: device.memory()?.total, ranks, ledger })
    }
}

impl ProcessResult {
    /// The first process's own, and blank ones for those that `error` has kept from reporting.
    pub fn with_the_others_lost(self, workload: &Workload, error: Error) -> Vec<Self> {
        let share = self.records.len() as u32;
        let sites = vec![SiteRecord::default(); workload.sites.len()];
        let mut records =
            vec![Record { sites, ..Record::default() }; (workload.ranks - share) as usize];
        records[0].fault = Some(Box::new(Fault {
            error: error.renumbered(|process| process * share),
            within: None,
            rank: 0,
            at: self.records.iter().map(|record| record.finished).max().unwrap_or_default(),
            position: Position::default(),
            request_number: None,
        }));
        vec![self, Self { records, ..Self::default() }]
    }
}

/// `all` are in the order of their ranks.
pub fn combine(all: Vec<ProcessResult>) -> RunResult {
    let processes = all.len();
    let first_failure = all.iter().find_map(|each| each.first_failure);
    let mut records = Vec::new();
    let mut frames = Vec::new();
    let mut devices = BTreeMap::<_, Vec<DeviceLedger>>::new();
    for each in all {
        records.extend(each.records);
        frames.extend(each.last);
        for ledgers in each.devices {
            devices.entry(ledgers.id).or_default().push(ledgers);
        }
    }
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.sort_by_key(|ledgers| ledgers[0].ranks[0]);
    let mut setting = format!("{} × {}", devices.len(), devices[0][0].name);
    if processes > 1 {
        setting += &format!(", in {processes} processes");
    }
    let state = |ledgers: Vec<DeviceLedger>| {
        let ranks = ledgers.iter().flat_map(|each| each.ranks.clone()).collect();
        let capacity = ledgers[0].capacity;
        let ledgers = ledgers.into_iter().map(|each| LedgerRef::Copied(each.ledger.into()));
        DeviceState::new(ranks, ledgers.collect(), capacity, 0)
    };
    let last = Snapshot::merged(frames);
    RunResult {
        records,
        devices: devices.into_iter().map(state).collect(),
        checked: true,
        waits: first_failure.and_then(|rank| last.as_ref()?.explain_waits(Some(rank))),
        frames: Vec::from_iter(last),
        setting,
        ..RunResult::default()
    }
}
