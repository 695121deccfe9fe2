//! Drives every rank's runner on one thread, in simulated time.

use std::sync::Arc;
use std::time::Duration;

use ringwright_engine::comm::{Context, observe};
use ringwright_scenarios::{LaunchMode, Scenario};
use ringwright_sim::quirks::NONBLOCKING_CALL_TIME;
use ringwright_sim::{FaultEvent, Simulation, Time};
use ringwright_telemetry::snapshot::{Diagnosis, HostState, Snapshot};
use ringwright_text::BadInput;
use ringwright_types::Rank;

use super::SimOptions;
use super::footprint::Footprint;
use super::recorder::SnapshotRecorder;
use crate::rank::{RankRunner, RunContext, Yield};
use crate::{Outcome, Stall, rank_states};

/// The host's time for one launch.
const CALL_TIME: Time = 4.3e-6;
/// Commands on a stream beyond which a launch blocks.
const QUEUE_DEPTH: u64 = 1024;
/// The token that wakes all ranks which wait for their peers' hosts.
const RETRY_INIT: u64 = Simulation::IDLE - 1;
/// Events between two looks at the progress.
const TICK_EVENTS: u64 = 1 << 16;
/// Added to a rank's token for its death.
const KILL: u64 = 1 << 32;

pub struct Driver<'a> {
    pub scenario: &'a Scenario,
    pub options: &'a SimOptions,
    pub simulation: &'a Simulation,
    pub run: &'a RunContext<'a>,
    pub contexts: &'a [Arc<Context>],
    pub recorder: Option<SnapshotRecorder>,
    pub footprint: Footprint,
}

enum End {
    Finished,
    Failed(Rank),
    /// Nothing can happen any more. It has been so since this time.
    Stuck(Time),
    Halted(FaultEvent),
}

impl Driver<'_> {
    /// Runs until every rank has finished or one has failed, and says where the waits then lead.
    pub fn drive(
        &mut self,
        runners: &mut [RankRunner],
    ) -> Result<(Option<Diagnosis>, Option<Stall>), BadInput> {
        let workload = self.run.workload;
        let at = Duration::from_secs_f64;
        let end = self.run(runners)?;
        self.record_snapshot(runners);
        Ok(match end {
            End::Finished => (None, None),
            End::Failed(rank) => (self.snapshot(runners).explain_waits(Some(rank)), None),
            End::Stuck(since) => {
                let waits =
                    self.snapshot(runners).explain_waits(None).unwrap_or_else(|| Diagnosis {
                        cause: "nothing can go on, though no rank waits for another".into(),
                        ..Diagnosis::default()
                    });
                let events = self.simulation.fault_events();
                let stalled = events.iter().find(|event| Some(self.rank_of(event)) == waits.rank);
                let is_left = |runner: &&RankRunner| {
                    !matches!(runner.state(), HostState::Finished | HostState::Dead)
                };
                let position = stalled
                    .map(|event| workload.position_of(event.tag))
                    .or_else(|| runners.iter().find(is_left).map(RankRunner::position))
                    .unwrap_or_default();
                (Some(waits), Some(Stall { outcome: Outcome::Hang, position, at: at(since) }))
            }
            End::Halted(event) => {
                let rank = self.rank_of(&event);
                let position = workload.position_of(event.tag);
                let (cause, remedies) = cause_and_remedies(&event);
                let stall =
                    Stall { outcome: Outcome::Error, position, at: at(self.simulation.now()) };
                (Some(Diagnosis::of(rank, cause, remedies)), Some(stall))
            }
        })
    }

    fn record_snapshot(&mut self, runners: &[RankRunner]) {
        if let Some(mut recorder) = self.recorder.take() {
            recorder.add(self.snapshot(runners), self.simulation);
            self.recorder = Some(recorder);
        }
    }

    fn rank_of(&self, event: &FaultEvent) -> Rank {
        (event.stream / self.run.workload.streams.len()) as Rank
    }

    fn snapshot(&self, runners: &[RankRunner]) -> Snapshot {
        self.simulation.write_records();
        let by_gpu = self.contexts.chunks(self.scenario.cluster.ranks_per_gpu as usize);
        let distinct = by_gpu.map(|sharing| {
            if self.scenario.launch == LaunchMode::ProcessPerGpu { sharing } else { &sharing[..1] }
        });
        let mut snapshot = observe(distinct, &|tag| self.run.workload.position_of(tag).to_string());
        rank_states::set_states(&mut snapshot, 0, runners.iter().map(RankRunner::state));
        snapshot.title = self.scenario.name.clone();
        snapshot.library = self.scenario.library.name().into();
        snapshot.time_us = self.simulation.now() * 1e6;
        snapshot.iteration = runners[0].iteration();
        snapshot.is_simulated = true;
        for event in self.simulation.fault_events() {
            let (cause, remedies) = cause_and_remedies(&event);
            snapshot.ranks[self.rank_of(&event) as usize].state =
                HostState::Stuck { cause, remedies };
        }
        snapshot
    }

    fn run(&mut self, runners: &mut [RankRunner]) -> Result<End, BadInput> {
        let simulation = self.simulation;
        let mut unfinished = runners.len();
        let mut waiting = Vec::<(u64, Time)>::new();
        let mut rounds_seen = 0;
        let mut is_over = vec![false; runners.len()];
        let mut first_failure = None;
        for rank in 0..runners.len() as u64 {
            simulation.wake_at(0.0, rank);
        }
        for (rank, at) in simulation.deaths() {
            simulation.wake_at(at, KILL + u64::from(rank));
        }
        let mut wake_ups = 0u64;
        let mut events = 0;
        while unfinished > 0 {
            let Some(token) = simulation.next_wake_up(&mut events) else {
                let since = simulation.now();
                if simulation.break_stall() || self.wake_at_deadline(&mut waiting) {
                    continue;
                }
                return Ok(End::Stuck(since));
            };
            wake_ups += 1;
            if token == Simulation::TICK || wake_ups % 1024 == 1 {
                self.footprint.check()?;
                let share = || runners[0].share_taken() * simulation.share_finished();
                if let Some(report_progress) = &self.options.progress {
                    report_progress(share());
                }
            }
            if token == Simulation::TICK || token == Simulation::IDLE {
                self.record_snapshot(runners);
                events = self.recorder.as_ref().map_or(TICK_EVENTS, |recorder| recorder.stride);
                match simulation.fault_events().into_iter().find(|event| event.is_error) {
                    Some(event) => return Ok(End::Halted(event)),
                    None => continue,
                }
            }
            let rank = (token % KILL) as usize;
            let now = simulation.now();
            if token == RETRY_INIT {
                for (rank, _) in waiting.drain(..) {
                    simulation.wake_at(now, rank);
                }
            }
            if token == RETRY_INIT || is_over[rank] {
                continue;
            }
            let runner = &mut runners[rank];
            let mut pause = Yield::Continue;
            if token >= KILL {
                let streams =
                    runner.die(!self.scenario.library.is_vendor(), Duration::from_secs_f64(now));
                for &stream in streams.iter() {
                    simulation.kill(stream);
                }
                simulation.wake_at(now, RETRY_INIT);
                pause = Yield::Finished;
            }
            while pause == Yield::Continue {
                pause = runner.advance(Duration::from_secs_f64(now));
                if runner.has_failed() && first_failure.is_none() {
                    first_failure = Some(End::Failed(rank as Rank));
                }
                if !self.options.runs_to_end
                    && let Some(end) = first_failure
                {
                    return Ok(end);
                }
            }
            match pause {
                Yield::Launched(stream) if simulation.backlog(stream) > QUEUE_DEPTH => {
                    simulation.wake_when_drained(stream, QUEUE_DEPTH / 2, token);
                }
                Yield::Launched(_) => simulation.wake_at(now + self.call_time(rank as u32), token),
                Yield::Draining(stream) => simulation.wake_when_drained(stream, 0, token),
                Yield::WaitingForPeers => waiting.push((token, now)),
                Yield::Finished | Yield::Continue => {
                    unfinished -= 1;
                    is_over[rank] = true;
                }
            }
            let completed = self.run.rendezvous.completed();
            if completed != rounds_seen {
                rounds_seen = completed;
                simulation.wake_at(now, RETRY_INIT);
            }
        }
        Ok(first_failure.unwrap_or(End::Finished))
    }

    /// Wakes the ranks that wait for their peers once their deadline has passed, if they have one.
    fn wake_at_deadline(&self, waiting: &mut Vec<(u64, Time)>) -> bool {
        let Some(timeout) = self.contexts[0].config.timeout else { return false };
        if waiting.is_empty() {
            return false;
        }
        for (rank, since) in waiting.drain(..) {
            self.simulation.wake_at(since + timeout.as_secs_f64() + 1e-3, rank);
        }
        true
    }

    /// One thread launches for each of a node's ranks in turn.
    fn call_time(&self, rank: u32) -> Time {
        let Scenario { cluster, library, nonblocking, launch, .. } = self.scenario;
        let on_node = self.simulation.network().node_type(rank / cluster.ranks_per_gpu).gpus
            * cluster.ranks_per_gpu;
        let each =
            if *nonblocking && library.is_vendor() { NONBLOCKING_CALL_TIME } else { CALL_TIME };
        each * f64::from(if *launch == LaunchMode::OneThread { on_node } else { 1 })
    }
}

fn cause_and_remedies(FaultEvent { symptom, .. }: &FaultEvent) -> (String, Vec<String>) {
    (symptom.cause.clone(), symptom.remedies.iter().map(|&remedy| remedy.into()).collect())
}
