//! Plays a scenario on real devices, a thread for each rank.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ringwright_engine::comm::Context;
use ringwright_engine::config::CommOptions;
use ringwright_engine::protocol::MemoryKind;
use ringwright_os::Backoff;
use ringwright_runtime::CommunicatorId;
use ringwright_runtime::watch::{call_log, dump, set_annotator};
use ringwright_telemetry::StallDetector;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_types::{Error, Rank};

use crate::player::{Data, Pause, Player, Stage};
use crate::report::{Performance, Report};
use crate::scenario::{Scenario, Workload};
use crate::testimony::{DeviceBooks, Testimony};
use crate::watch::Bulletin;
use crate::{BadInput, Machine, testimony};

const FRAME_INTERVAL: Duration = Duration::from_millis(250);

/// Is shown snapshots of a run, and answers whether it should go on.
pub type Audience<'a> = Option<&'a mut dyn FnMut(Snapshot) -> bool>;

impl Machine {
    /// `None` in a process that does not speak for the job.
    pub(crate) fn perform(
        &self,
        title: &str,
        workload: &Workload,
        options: CommOptions,
        is_benchmark: bool,
        mut audience: Audience,
    ) -> Result<Option<Performance>, BadInput> {
        self.refuse_if_too_large(workload)?;
        dump::on_termination();
        let job = self.job.as_ref();
        let (salt, rendezvous) = match job {
            Some(job) => (job.start(), job.rendezvous.clone()),
            None => {
                let transport = self.context_of(self.own.start).config.transport;
                let (id, rendezvous) = CommunicatorId::for_transport(transport)?.resolve()?;
                // The low bits of a workload's ids number its groups.
                (id.rotate_right(16), rendezvous)
            }
        };
        let stage = Stage {
            workload,
            rendezvous,
            salt,
            options,
            on_call: Some(call_log::note_recent),
            data: Data::In(MemoryKind::Device),
            is_benchmark,
        };
        let (epoch, first_failure) = (Instant::now(), OnceLock::new());
        let player = |rank| Player::new(&stage, rank, self.context_of(rank).clone());
        let mut players: Vec<_> = self.own.clone().map(player).collect::<Result<_, _>>()?;

        let bulletin = Arc::new(Bulletin::new(title, workload, self.own.clone()));
        let mut detector = StallDetector::default();
        let mut sample = || {
            let mut snapshot = ringwright_runtime::watch::snapshot();
            detector.diagnose(&mut snapshot);
            snapshot
        };
        set_annotator(Arc::<Bulletin>::downgrade(&bulletin));
        std::thread::scope(|scope| {
            let (first_failure, bulletin, (running, all_done)) =
                (&first_failure, &*bulletin, mpsc::channel::<()>());
            for (rank, player) in self.own.clone().zip(&mut players) {
                let (running, context) = (running.clone(), self.context_of(rank));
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
            while all_done.recv_timeout(FRAME_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if let Some(process) = job.and_then(|job| job.alarmed_by()) {
                    first_failure.get_or_init(|| process * self.own.len() as u32);
                } else if audience.as_mut().is_some_and(|show| !show(sample())) {
                    first_failure.get_or_init(|| 0);
                }
            }
            Ok(())
        })?;
        let first_failure = first_failure.into_inner();
        job.iter().filter(|_| first_failure.is_some()).for_each(|job| job.raise_alarm());
        let own = Testimony {
            records: players.iter().map(Player::record).collect(),
            devices: self.seats().map(DeviceBooks::read).collect::<Result<_, _>>()?,
            last: (audience.is_some() || job.is_some() || first_failure.is_some())
                .then(|| sample()),
            first_failure,
        };
        let all = match job.map(|job| job.collect(&own, Some(0))) {
            None => vec![own],
            Some(Ok(all)) => all,
            Some(Err(error)) if self.speaks() => own.with_the_others_lost(workload, error),
            Some(Err(error)) => {
                tracing::error!("{}", error.renumbered(|process| process * self.own.len() as u32));
                Vec::new()
            }
        };
        Ok(self.speaks().then(|| testimony::combine(all)))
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
    let (mut backoff, mut previous, mut now) = (Backoff::default(), Pause::Stepped, Duration::ZERO);
    loop {
        // The clock takes a tenth as long as a small call, and no measurement ends right after one.
        now = if let Pause::Launched(_) = previous { now } else { epoch.elapsed() };
        let pause = player.advance(now);
        bulletin.post(rank, player, [std::mem::replace(&mut previous, pause), pause]);
        // A dump must come before the next step, which aborts the rank's communicators.
        if let Some(error) = player.error() {
            dump::on_failure(error);
            first_failure.get_or_init(|| rank);
        } else if let Some(&culprit) = first_failure.get() {
            dump::on_failure(&Error::Aborted { rank: culprit });
            player.stop(culprit, epoch.elapsed());
        }
        match pause {
            Pause::Finished => return,
            Pause::Stepped | Pause::Launched(_) => backoff = Backoff::default(),
            Pause::Draining(_) => backoff.pause(),
            Pause::Meeting => {
                context.device.queue().progress();
                backoff.pause();
            }
        }
    }
}

/// `None` in a process that does not speak for the job.
pub fn run(
    scenario: &Scenario,
    machine: &Machine,
    audience: Audience,
) -> Result<Option<Report>, BadInput> {
    let options = scenario.library.options();
    let performance =
        machine.perform(&scenario.name, &scenario.workload, options, false, audience)?;
    Ok(performance.map(|performance| Report::new(scenario, performance)))
}
