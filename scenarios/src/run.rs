//! Plays a scenario on real devices, a thread for each rank.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ringwright_engine::config::Config;
use ringwright_engine::context::Context;
use ringwright_engine::device::Residence;
use ringwright_engine::units::{Bytes, MIB};
use ringwright_engine::{Error, Rank};
use ringwright_runtime::internal::Backoff;
use ringwright_runtime::{Backend, Device, config_from_env};
use ringwright_sim::quirks;

use crate::player::{Data, Pause, Player, Stage, bytes_needed};
use crate::report::{DeviceState, Performance, Report};
use crate::scenario::{self, BenchStep, Scenario, Step, Workload};
use crate::{BadInput, watch};

/// More threads than this would spend their time on each other.
const MAX_THREADS: u32 = 1024;

/// The devices onto which ranks are folded: rank `r` runs on device `r mod count`.
pub struct Machine {
    backend: Backend,
    devices: Vec<Device>,
    ranks: u32,
}

impl From<Error> for BadInput {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

impl Machine {
    pub fn open(
        backend: Backend,
        ranks: u32,
        scenario: Option<&Scenario>,
    ) -> Result<Self, BadInput> {
        if !(1..=MAX_THREADS).contains(&ranks) {
            return Err(BadInput(format!(
                "one machine runs 1 to {MAX_THREADS} ranks, not {ranks}; `sim` takes more"
            )));
        }
        let config = scenario
            .into_iter()
            .fold(config_from_env()?, |config, scenario| scenario.configure(config));
        let count = backend.device_count()?.min(ranks as usize);
        let quirks = scenario.map_or(&[][..], |scenario| &scenario.quirks);
        let open = |index| {
            let plain = Device::open(backend, index, config.clone())?.context().device.clone();
            Ok(Device::from_context(Context::new(quirks::wrap(plain, quirks), config.clone())))
        };
        let devices: Vec<_> = (0..count).map(open).collect::<Result<_, Error>>()?;
        let (sharing, (queues, remedy)) =
            (ranks.div_ceil(count as u32), devices[0].context().device.info().queues);
        let streams = scenario.map_or(1, |scenario| scenario.workload.streams.len() as u32);
        if sharing * streams > queues {
            let needed = sharing * streams;
            return Err(BadInput(format!(
                "{sharing} ranks on a device need {needed} streams, and it runs {queues} at once; {remedy}"
            )));
        }
        Ok(Self { backend, devices, ranks })
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    pub(crate) fn first_context(&self) -> &Arc<Context> {
        self.devices[0].context()
    }

    /// A line for each device, saying which ranks it has.
    pub fn mapping(&self) -> Vec<String> {
        let line = |(index, device): (usize, &Device)| {
            let ranks: Vec<_> = (index as u32..self.ranks)
                .step_by(self.devices.len())
                .map(|rank| rank.to_string())
                .collect();
            let listed = if ranks.len() > 8 {
                format!("{}, {}, … {}", ranks[0], ranks[1], ranks[ranks.len() - 1])
            } else {
                ranks.join(", ")
            };
            format!(
                "{} device {index}, {}: rank{} {listed}",
                self.backend,
                device.name(),
                if ranks.len() > 1 { "s" } else { "" }
            )
        };
        self.devices.iter().enumerate().map(line).collect()
    }

    pub(crate) fn perform(
        &self,
        workload: &Workload,
        is_benchmark: bool,
    ) -> Result<Performance, BadInput> {
        let room = |device: &Device| Ok((device.name().to_owned(), device.memory()?.free));
        refuse_if_too_large(
            workload,
            &self.devices.iter().map(room).collect::<Result<Vec<_>, Error>>()?,
            true,
        )?;
        let stage = Stage {
            workload,
            rendezvous: Arc::default(),
            data: Data::In(Residence::Device),
            is_benchmark,
        };
        let contexts = self.devices.iter().map(|device| device.context().clone()).cycle();
        let players = (0..self.ranks)
            .zip(contexts)
            .map(|(rank, context)| Ok((Player::new(&stage, rank, context.clone())?, context)));
        let mut players = players.collect::<Result<Vec<_>, Error>>()?;

        let (epoch, first_failure) = (Instant::now(), OnceLock::new());
        std::thread::scope(|scope| {
            for (rank, (player, context)) in (0..).zip(&mut players) {
                let first_failure = &first_failure;
                let thread = std::thread::Builder::new()
                    .spawn_scoped(scope, move || play(rank, player, context, epoch, first_failure));
                if let Err(error) = thread {
                    first_failure.get_or_init(|| rank);
                    return Err(BadInput(format!(
                        "cannot start a thread for rank {rank}: {error}"
                    )));
                }
            }
            Ok(())
        })?;

        let state = |(index, device): (u32, &Device)| {
            let sharing = vec![
                device.context().clone();
                (self.ranks - index).div_ceil(self.devices.len() as u32) as usize
            ];
            Ok(DeviceState::new(
                &sharing,
                index,
                self.devices.len() as u32,
                device.memory()?.total,
                0,
            ))
        };
        Ok(Performance {
            records: players.iter().map(|(player, _)| player.record()).collect(),
            devices: (0..).zip(&self.devices).map(state).collect::<Result<_, Error>>()?,
            checked: true,
            waits: first_failure.get().and_then(|&rank| {
                let states = players.iter().map(|(player, _)| player.state());
                let sites =
                    self.devices.iter().map(|device| std::slice::from_ref(device.context()));
                watch::snapshot(workload, sites, states).explain_waits(Some(rank))
            }),
            setting: format!("{} × {}", self.devices.len(), self.devices[0].name()),
            ..Performance::default()
        })
    }
}

fn play(
    rank: Rank,
    player: &mut Player,
    context: &Context,
    epoch: Instant,
    first_failure: &OnceLock<Rank>,
) {
    let mut backoff = Backoff::default();
    loop {
        let pause = player.advance(epoch.elapsed());
        if player.has_failed() {
            first_failure.get_or_init(|| rank);
        } else if let Some(&culprit) = first_failure.get() {
            player.stop(culprit, epoch.elapsed());
        }
        match pause {
            Pause::Finished => return,
            Pause::Stepped | Pause::Launched(_) => backoff = Backoff::default(),
            Pause::Draining(_) => backoff.pause(),
            Pause::Meeting => {
                context.device.help();
                backoff.pause();
            }
        }
    }
}

pub fn run(scenario: &Scenario, machine: &Machine) -> Result<Report, BadInput> {
    Ok(Report::new(scenario, machine.perform(&scenario.workload, false)?))
}

pub(crate) fn host_memory() -> u64 {
    Device::open(Backend::Host, 0, Config::default())
        .and_then(|host| host.memory())
        .map_or(u64::MAX, |memory| memory.free)
}

/// The most that `steps` have allocated at once, given what they start with.
fn peak_allocated(
    steps: &[Step],
    rank: Rank,
    sizes: &mut HashMap<Arc<str>, u64>,
    held: &mut u64,
) -> u64 {
    let mut peak = *held;
    for step in steps {
        match step {
            Step::Alloc { name, bytes, .. } => {
                sizes.insert(name.clone(), *bytes);
                *held = held.saturating_add(*bytes);
            }
            Step::Free(name) => *held = held.saturating_sub(sizes.get(name).copied().unwrap_or(0)),
            Step::Only { ranks, steps } if ranks.contains(&rank) => {
                peak = peak.max(peak_allocated(steps, rank, sizes, held))
            }
            Step::Repeat { times: times @ 1.., steps } => {
                let before = *held;
                let first_peak = peak_allocated(steps, rank, sizes, held);
                let later_growth = held.saturating_sub(before).saturating_mul(times - 1);
                (peak, *held) = (
                    peak.max(first_peak.saturating_add(later_growth)),
                    held.saturating_add(later_growth),
                );
            }
            _ => {}
        }
        peak = peak.max(*held);
    }
    peak
}

/// Refuses a workload whose test buffers, and `alloc`s if they are real, exceed some device's room.
pub(crate) fn refuse_if_too_large(
    workload: &Workload,
    rooms: &[(String, u64)],
    allocates: bool,
) -> Result<(), BadInput> {
    /// A generous allowance for a device's pool and arenas.
    const LIBRARY: u64 = 128 * MIB;
    let mut needs = vec![LIBRARY; rooms.len()];
    for rank in 0..workload.ranks {
        let (mut kept, mut largest_passing, mut seen) = (0u64, 0, HashSet::new());
        let bytes = |site: &scenario::Site| {
            site.group.place(rank).map_or(0, |place| bytes_needed(site, place))
        };
        scenario::visit(&workload.steps, rank, &mut |step| match step {
            Step::Bench(BenchStep::Prepare(site)) => {
                seen.insert(site.buffer_key());
                largest_passing = largest_passing.max(bytes(site));
            }
            Step::Call(site) if seen.insert(site.buffer_key()) => {
                kept = kept.saturating_add(bytes(site))
            }
            _ => {}
        });
        let allocated = if allocates {
            peak_allocated(&workload.steps, rank, &mut HashMap::new(), &mut 0)
        } else {
            0
        };
        let need = &mut needs[rank as usize % rooms.len()];
        *need = [kept, largest_passing, allocated].into_iter().fold(*need, u64::saturating_add);
    }
    match needs.iter().zip(rooms).find(|(need, (_, free))| *need > free) {
        Some((&need, (name, free))) => Err(BadInput(format!(
            "the ranks on {name} need {} for their allocations and test buffers, and {} is free",
            Bytes(need),
            Bytes(*free)
        ))),
        None => Ok(()),
    }
}
