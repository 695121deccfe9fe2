//! Runs a workload on real devices, a thread for each rank.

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
use ringwright_text::BadInput;
use ringwright_types::{Error, Rank};
use ringwright_workloads::Workload;

use crate::process_result::{DeviceLedger, ProcessResult};
use crate::rank::{Data, RankRunner, RunContext, Yield};
use crate::rank_states::RankStates;
use crate::{LocalDevices, RunResult, process_result};

const FRAME_INTERVAL: Duration = Duration::from_millis(250);

/// Receives snapshots of a run, and returns whether the run should go on.
pub type RunObserver<'a> = Option<&'a mut dyn FnMut(Snapshot) -> bool>;

impl LocalDevices {
    /// Returns `None` in every process but the one that reports.
    pub fn run(
        &self,
        title: &str,
        workload: &Workload,
        options: CommOptions,
        is_benchmark: bool,
        mut observer: RunObserver,
    ) -> Result<Option<RunResult>, BadInput> {
        self.refuse_if_too_large(workload)?;
        dump::on_termination();
        let job = self.job.as_ref();
        let (salt, rendezvous) = match job {
            Some(job) => (job.start(), job.rendezvous.clone()),
            None => {
                let transport = self.context_of(self.own.start).config.transport;
                let id = if self.has_pretended_nodes {
                    CommunicatorId::from_bytes(CommunicatorId::new_shared()?)
                } else {
                    CommunicatorId::for_transport(transport)?
                };
                let (id, rendezvous) = id.resolve()?;
                // The low bits of a workload's ids number its groups.
                (id.rotate_right(16), rendezvous)
            }
        };
        let run = RunContext {
            workload,
            rendezvous,
            salt,
            options,
            on_call: Some(call_log::note_recent),
            data: Data::In(MemoryKind::Device),
            is_benchmark,
        };
        let epoch = Instant::now();
        let first_failure = OnceLock::new();
        let runner = |rank| RankRunner::new(&run, rank, self.context_of(rank).clone());
        let mut runners: Vec<_> = self.own.clone().map(runner).collect::<Result<_, _>>()?;

        let states = Arc::new(RankStates::new(title, workload, self.own.clone()));
        let mut detector = StallDetector::default();
        let mut sample = || {
            let mut snapshot = ringwright_runtime::watch::snapshot();
            detector.diagnose(&mut snapshot);
            snapshot
        };
        set_annotator(Arc::<RankStates>::downgrade(&states));
        std::thread::scope(|scope| {
            let first_failure = &first_failure;
            let states = &*states;
            let (running, all_done) = mpsc::channel::<()>();
            for (rank, runner) in self.own.clone().zip(&mut runners) {
                let running = running.clone();
                let context = self.context_of(rank);
                let work = move || {
                    run_rank(rank, runner, context, states, epoch, first_failure);
                    drop(running);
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
                if let Some(process) = job.and_then(|job| job.aborted_by()) {
                    first_failure.get_or_init(|| process * self.own.len() as u32);
                } else if observer.as_mut().is_some_and(|show| !show(sample())) {
                    first_failure.get_or_init(|| 0);
                }
            }
            Ok(())
        })?;
        let first_failure = first_failure.into_inner();
        if let Some(job) = job
            && first_failure.is_some()
        {
            job.abort();
        }
        let own = ProcessResult {
            records: runners.iter().map(RankRunner::record).collect(),
            devices: self.ranks_by_device().map(DeviceLedger::read).collect::<Result<_, _>>()?,
            last: (observer.is_some() || job.is_some() || first_failure.is_some()).then(sample),
            first_failure,
        };
        let all = match job.map(|job| job.collect(&own, Some(0))) {
            None => vec![own],
            Some(Ok(all)) => all,
            Some(Err(error)) if self.is_reporter() => own.with_the_others_lost(workload, error),
            Some(Err(error)) => {
                tracing::error!("{}", error.renumbered(|process| process * self.own.len() as u32));
                Vec::new()
            }
        };
        Ok(self.is_reporter().then(|| process_result::combine(all)))
    }
}

fn run_rank(
    rank: Rank,
    runner: &mut RankRunner,
    context: &Context,
    states: &RankStates,
    epoch: Instant,
    first_failure: &OnceLock<Rank>,
) {
    let mut backoff = Backoff::default();
    let mut previous = Yield::Continue;
    let mut now = Duration::ZERO;
    loop {
        // Reading the clock costs a tenth of a small call, and no measurement ends with a launch.
        if !matches!(previous, Yield::Launched(_)) {
            now = epoch.elapsed();
        }
        let pause = runner.advance(now);
        states.update(rank, runner, [previous, pause]);
        previous = pause;
        // A dump must come before the next step, which aborts the rank's communicators.
        if let Some(error) = runner.error() {
            dump::on_failure(error);
            first_failure.get_or_init(|| rank);
        } else if let Some(&culprit) = first_failure.get() {
            dump::on_failure(&Error::Aborted { rank: culprit });
            runner.stop(culprit, epoch.elapsed());
        }
        match pause {
            Yield::Finished => return,
            Yield::Continue | Yield::Launched(_) => backoff = Backoff::default(),
            Yield::Draining(_) => backoff.pause(),
            Yield::WaitingForPeers => {
                context.device.queue().progress();
                backoff.pause();
            }
        }
    }
}
