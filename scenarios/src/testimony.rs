//! What each process has seen of a real run, and the performance that they make together.

use std::collections::BTreeMap;

use ringwright_engine::memory::ledger::Ledger;
use ringwright_runtime::Device;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_types::{Error, Rank, Result};
use serde::{Deserialize, Serialize};

use crate::player::{Fault, Record, SiteRecord};
use crate::report::{Books, DeviceState, Performance};
use crate::scenario::{Position, Workload};

#[derive(Default, Serialize, Deserialize)]
pub struct Testimony {
    /// Of its ranks, in order.
    pub records: Vec<Record>,
    pub devices: Vec<DeviceBooks>,
    pub last: Option<Snapshot>,
    pub first_failure: Option<Rank>,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceBooks {
    /// Its machine and itself.
    id: (u64, u128),
    name: String,
    capacity: u64,
    ranks: Vec<Rank>,
    ledger: Ledger,
}

impl DeviceBooks {
    pub fn read((device, ranks): (&Device, Vec<Rank>)) -> Result<Self> {
        let (context, name) = (device.context(), device.name().into());
        let id = (context.location.node, context.location.device);
        let ledger = context.memory.read_ledger(Ledger::clone);
        Ok(Self { id, name, capacity: device.memory()?.total, ranks, ledger })
    }
}

impl Testimony {
    /// The first process's own, and blank ones for those that `error` has kept from reporting.
    pub fn with_the_others_lost(self, workload: &Workload, error: Error) -> Vec<Self> {
        let share = self.records.len() as u32;
        let sites = vec![SiteRecord::default(); workload.sites.len()];
        let mut records =
            vec![Record { sites, ..Record::default() }; (workload.ranks - share) as usize];
        records[0].fault = Some(Fault {
            error: error.renumbered(|process| process * share),
            within: None,
            rank: 0,
            at: self.records.iter().map(|record| record.finished).max().unwrap_or_default(),
            position: Position::default(),
            request_number: None,
        });
        vec![self, Self { records, ..Self::default() }]
    }
}

/// `all` are in the order of their ranks.
pub fn combine(all: Vec<Testimony>) -> Performance {
    let (processes, first_failure) = (all.len(), all.iter().find_map(|each| each.first_failure));
    let (mut records, mut frames) = (Vec::new(), Vec::new());
    let mut devices = BTreeMap::<_, Vec<DeviceBooks>>::new();
    for each in all {
        records.extend(each.records);
        frames.extend(each.last);
        each.devices.into_iter().for_each(|books| devices.entry(books.id).or_default().push(books));
    }
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.sort_by_key(|books| books[0].ranks[0]);
    let mut setting = format!("{} × {}", devices.len(), devices[0][0].name);
    setting.extend((processes > 1).then(|| format!(", in {processes} processes")));
    let state = |books: Vec<DeviceBooks>| {
        let ranks = books.iter().flat_map(|each| each.ranks.clone()).collect();
        let capacity = books[0].capacity;
        let ledgers = books.into_iter().map(|each| Books::Closed(each.ledger.into()));
        DeviceState::new(ranks, ledgers.collect(), capacity, 0)
    };
    let last = Snapshot::merged(frames);
    Performance {
        records,
        devices: devices.into_iter().map(state).collect(),
        checked: true,
        waits: first_failure.and_then(|rank| last.as_ref()?.explain_waits(Some(rank))),
        frames: Vec::from_iter(last),
        setting,
        ..Performance::default()
    }
}
