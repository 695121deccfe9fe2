//! The real devices onto which a workload's ranks are folded.

use ringwright_engine::comm::ContextDesc;
use ringwright_engine::topology::Location;
use std::ops::Range;
use std::sync::Arc;

use ringwright_engine::comm::Context;
use ringwright_engine::hal::Capabilities;
use ringwright_runtime::internal::Vendor;
use ringwright_runtime::{Backend, Device, Launcher, config_from_env};
use ringwright_scenarios::Scenario;
use ringwright_sim::quirks;
use ringwright_text::BadInput;
use ringwright_types::{Error, Rank};
use ringwright_workloads::Workload;

use crate::capacity::{Room, refuse_if_too_large};
use crate::job::Job;

/// More threads than this would spend their time on each other.
const MAX_THREADS: u32 = 1024;

/// This process's ranks, which take its devices in turn.
pub struct LocalDevices {
    backend: Backend,
    /// With their numbers.
    devices: Vec<(usize, Device)>,
    pub own: Range<Rank>,
    ranks: u32,
    pub job: Option<Job>,
    pub has_pretended_nodes: bool,
}

/// The nodes that `RINGWRIGHT_PRETEND_NODES` divides the ranks into, to try a network on one machine.
fn pretended_nodes(ranks: u32) -> Result<Option<u32>, BadInput> {
    const VARIABLE: &str = "RINGWRIGHT_PRETEND_NODES";
    let Some(text) = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    match text.trim().parse() {
        Ok(nodes) if nodes > 0 && ranks.is_multiple_of(nodes) => Ok(Some(nodes)),
        Ok(nodes) => {
            Err(BadInput(format!("{VARIABLE}: {ranks} ranks do not divide into {nodes} nodes")))
        }
        Err(_) => Err(BadInput(format!("{VARIABLE} is {text:?}, which is no number"))),
    }
}

/// A device for each rank, which claims to be in the node of its run of `size` ranks.
fn in_pretended_nodes(
    devices: &[(usize, Device)],
    own: Range<Rank>,
    size: u32,
) -> Vec<(usize, Device)> {
    let moved = |(rank, (index, device)): (Rank, &(usize, Device))| {
        let context = device.context();
        let location = Location { node: (rank / size).into(), ..context.location };
        (*index, Device::from_context(ContextDesc { location, ..context.desc() }.build()))
    };
    own.zip(devices.iter().cycle()).map(moved).collect()
}

impl LocalDevices {
    /// The ranks that each of `processes` has.
    pub fn share(ranks: u32, processes: u32) -> Result<u32, BadInput> {
        match ranks / processes {
            _ if !ranks.is_multiple_of(processes) => {
                Err(BadInput(format!("{ranks} ranks do not divide among {processes} processes")))
            }
            share @ 1..=MAX_THREADS => Ok(share),
            share => Err(BadInput(format!(
                "one process runs 1 to {MAX_THREADS} ranks, not {share}; `sim` takes more"
            ))),
        }
    }

    /// Under a launcher, this waits for its other processes.
    pub fn open(
        backend: Backend,
        ranks: u32,
        scenario: Option<&Scenario>,
        launcher: Option<Launcher>,
    ) -> Result<Self, BadInput> {
        let (process, processes, local) =
            launcher.as_ref().map_or((0, 1, 0), |each| (each.rank, each.ranks, each.local_rank));
        let share = Self::share(ranks, processes)?;
        let present = backend.device_count()?;
        let mut config = config_from_env()?;
        if let Some(scenario) = scenario {
            config = scenario.configure(config);
        }
        let quirks = scenario.map_or(&[][..], |scenario| &scenario.quirks);
        let open = |position| {
            let index = (local as usize * share as usize + position) % present;
            let plain = Device::open(backend, index, config.clone())?.context().device.clone();
            let context = Context::new(quirks::wrap(plain, quirks), config.clone());
            Ok((index, Device::from_context(context)))
        };
        let mut devices: Vec<_> =
            (0..present.min(share as usize)).map(open).collect::<Result<_, Error>>()?;
        let sharing = share.div_ceil(devices.len() as u32);
        let Capabilities { queues, queues_remedy: remedy, .. } =
            *devices[0].1.context().device.capabilities();
        let needed =
            sharing * scenario.map_or(1, |scenario| scenario.workload.streams.len() as u32);
        if needed > queues {
            return Err(BadInput(format!(
                "{sharing} ranks on a device need {needed} streams, and it runs {queues} at once; {remedy}"
            )));
        }
        let own = process * share..(process + 1) * share;
        let pretended_nodes = pretended_nodes(ranks)?;
        if let Some(nodes) = pretended_nodes {
            devices = in_pretended_nodes(&devices, own.clone(), ranks / nodes);
        }
        let job = launcher.map(Job::join);
        Ok(Self {
            backend,
            devices,
            own,
            ranks,
            job: job.transpose()?,
            has_pretended_nodes: pretended_nodes.is_some(),
        })
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Whether this is the process that prints results.
    pub fn is_reporter(&self) -> bool {
        self.own.start == 0
    }

    /// Whether no process of the job has been lost.
    pub fn is_whole(&self) -> bool {
        self.job.as_ref().is_none_or(Job::is_whole)
    }

    pub fn context_of(&self, rank: Rank) -> &Arc<Context> {
        self.devices[(rank - self.own.start) as usize % self.devices.len()].1.context()
    }

    /// Makes the rank's GPU the calling thread's.
    pub fn make_current(&self, rank: Rank) -> Result<(), Error> {
        let ordinal = self.devices[(rank - self.own.start) as usize % self.devices.len()].0;
        match self.backend {
            Backend::Cuda => Vendor::Nvidia.make_current(ordinal),
            Backend::Hip => Vendor::Amd.make_current(ordinal),
            _ => Ok(()),
        }
    }

    pub fn refuse_if_too_large(&self, workload: &Workload) -> Result<(), BadInput> {
        for (device, ranks) in self.ranks_by_device() {
            let room =
                Room { name: device.name().into(), free_bytes: device.memory()?.free, ranks };
            refuse_if_too_large(workload, &room, true)?;
        }
        Ok(())
    }

    /// Each device with its ranks.
    pub fn ranks_by_device(&self) -> impl Iterator<Item = (&Device, Vec<Rank>)> {
        let ranks = |position| self.own.clone().skip(position).step_by(self.devices.len());
        self.devices.iter().enumerate().map(move |(at, (_, device))| (device, ranks(at).collect()))
    }

    /// A line for each device, saying which ranks it has.
    pub fn mapping(&self) -> Vec<String> {
        let line = |((device, ranks), (index, _)): ((&Device, Vec<Rank>), &(usize, _))| {
            let listed = match &ranks[..] {
                [only] => format!("rank {only}"),
                [first, second, .., last] if ranks.len() > 8 => {
                    format!("ranks {first}, {second}, … {last}")
                }
                all => {
                    let numbers: Vec<_> = all.iter().map(Rank::to_string).collect();
                    format!("ranks {}", numbers.join(", "))
                }
            };
            let process = self.job.as_ref().map(|_| format!(", in process {}", std::process::id()));
            let backend = self.backend;
            let name = device.name();
            format!("{backend} device {index}, {name}: {listed}{}", process.unwrap_or_default())
        };
        self.ranks_by_device().zip(&self.devices).map(line).collect()
    }
}
