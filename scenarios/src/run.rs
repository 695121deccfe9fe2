//! Plays a scenario on real devices, a thread for each rank.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ringwright_engine::context::Context;
use ringwright_engine::device::Residence;
use ringwright_engine::snapshot::Snapshot;
use ringwright_engine::{Error, Rank};
use ringwright_runtime::internal::Backoff;
use ringwright_runtime::watch::{Sampler, set_narrator};
use ringwright_runtime::{Backend, Device, config_from_env};
use ringwright_sim::quirks;

use crate::BadInput;
use crate::capacity::refuse_if_too_large;
use crate::player::{Data, Pause, Player, Stage};
use crate::report::{DeviceState, Performance, Report};
use crate::scenario::{Scenario, Workload};
use crate::watch::Bulletin;

const FRAME_INTERVAL: Duration = Duration::from_millis(250);

/// Is shown snapshots of a run, and answers whether it should go on.
pub type Audience<'a> = Option<&'a mut dyn FnMut(Snapshot) -> bool>;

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
        title: &str,
        workload: &Workload,
        is_benchmark: bool,
        mut audience: Audience,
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
        let (bulletin, mut sampler) =
            (Arc::new(Bulletin::new(title, workload)), Sampler::default());
        set_narrator(Arc::<Bulletin>::downgrade(&bulletin));
        std::thread::scope(|scope| {
            let (first_failure, bulletin, (running, all_done)) =
                (&first_failure, &*bulletin, mpsc::channel::<()>());
            for (rank, (player, context)) in (0..).zip(&mut players) {
                let running = running.clone();
                let work = move || {
                    (play(rank, player, context, bulletin, epoch, first_failure), drop(running))
                };
                if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, work) {
                    first_failure.get_or_init(|| rank);
                    return Err(BadInput(format!(
                        "cannot start a thread for rank {rank}: {error}"
                    )));
                }
            }
            drop(running);
            while let Some(show) = &mut audience
                && all_done.recv_timeout(FRAME_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                if !show(sampler.sample()) {
                    first_failure.get_or_init(|| 0);
                }
            }
            Ok(())
        })?;
        let last = (audience.is_some() || first_failure.get().is_some()).then(|| sampler.sample());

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
            waits: first_failure
                .get()
                .zip(last.as_ref())
                .and_then(|(&rank, last)| last.explain_waits(Some(rank))),
            frames: Vec::from_iter(last),
            setting: format!("{} × {}", self.devices.len(), self.devices[0].name()),
            ..Performance::default()
        })
    }
}

fn play(
    rank: Rank,
    player: &mut Player,
    context: &Context,
    bulletin: &Bulletin,
    epoch: Instant,
    first_failure: &OnceLock<Rank>,
) {
    let (mut backoff, mut previous) = (Backoff::default(), Pause::Stepped);
    loop {
        let pause = player.advance(epoch.elapsed());
        bulletin.post(rank, player, [std::mem::replace(&mut previous, pause), pause]);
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

pub fn run(scenario: &Scenario, machine: &Machine, audience: Audience) -> Result<Report, BadInput> {
    Ok(Report::new(scenario, machine.perform(&scenario.name, &scenario.workload, false, audience)?))
}
