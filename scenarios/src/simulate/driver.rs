//! Drives every rank's player on one thread, in simulated time.

use std::sync::Arc;
use std::time::Duration;

use ringwright_engine::comm::{Context, observe};
use ringwright_sim::quirks::NONBLOCKING_CALL_TIME;
use ringwright_sim::{FaultEvent, Simulation, Time};
use ringwright_telemetry::snapshot::{Diagnosis, HostState, Snapshot};
use ringwright_types::Rank;

use super::SimOptions;
use super::film::Film;
use crate::player::{Pause, Player, Stage};
use crate::report::{Outcome, Standstill};
use crate::scenario::{LaunchMode, Scenario};
use crate::watch;

/// The host's time for one launch.
const CALL_TIME: Time = 4.3e-6;
/// Commands on a stream beyond which a launch blocks.
const QUEUE_DEPTH: u64 = 1024;
/// The token that has all ranks which wait to meet look again.
const RECALL: u64 = Simulation::IDLE - 1;
/// Events between two looks at the progress.
const TICK_EVENTS: u64 = 1 << 16;
/// Added to a rank's token for its death.
const KILL: u64 = 1 << 32;

pub struct Driver<'a> {
    pub scenario: &'a Scenario,
    pub options: &'a SimOptions,
    pub simulation: &'a Simulation,
    pub stage: &'a Stage<'a>,
    pub contexts: &'a [Arc<Context>],
    pub film: Option<Film>,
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
    pub fn drive(&mut self, players: &mut [Player]) -> (Option<Diagnosis>, Option<Standstill>) {
        let (workload, at) = (self.stage.workload, Duration::from_secs_f64);
        let end = self.run(players);
        self.shoot(players);
        match end {
            End::Finished => (None, None),
            End::Failed(rank) => (self.snapshot(players).explain_waits(Some(rank)), None),
            End::Stuck(since) => {
                let waits =
                    self.snapshot(players).explain_waits(None).unwrap_or_else(|| Diagnosis {
                        cause: "nothing can go on, though no rank waits for another".into(),
                        ..Diagnosis::default()
                    });
                let mishaps = self.simulation.fault_events();
                let stalled = mishaps.iter().find(|mishap| self.rank_of(mishap) == waits.rank);
                let is_left = |player: &&Player| {
                    !matches!(player.state(), HostState::Finished | HostState::Dead)
                };
                let position = (stalled.map(|mishap| workload.position_of(mishap.tag)))
                    .or_else(|| players.iter().find(is_left).map(Player::position))
                    .unwrap_or_default();
                (Some(waits), Some(Standstill { outcome: Outcome::Hang, position, at: at(since) }))
            }
            End::Halted(mishap) => {
                let (rank, position) = (self.rank_of(&mishap), workload.position_of(mishap.tag));
                let (cause, remedies) = words(&mishap);
                let standstill =
                    Standstill { outcome: Outcome::Error, position, at: at(self.simulation.now()) };
                (
                    Some(Diagnosis { rank, cause, remedies, ..Diagnosis::default() }),
                    Some(standstill),
                )
            }
        }
    }

    fn shoot(&mut self, players: &[Player]) {
        if let Some(mut film) = self.film.take() {
            film.add(self.snapshot(players), self.simulation);
            self.film = Some(film);
        }
    }

    fn rank_of(&self, mishap: &FaultEvent) -> Rank {
        (mishap.stream / self.stage.workload.streams.len()) as Rank
    }

    fn snapshot(&self, players: &[Player]) -> Snapshot {
        self.simulation.write_records();
        let sites = self.contexts.chunks(self.scenario.cluster.ranks_per_gpu as usize);
        let distinct = sites.map(|site| {
            if self.scenario.launch == LaunchMode::ProcessPerGpu { site } else { &site[..1] }
        });
        let mut snapshot =
            observe(distinct, &|tag| self.stage.workload.position_of(tag).to_string());
        watch::set_states(&mut snapshot, 0, players.iter().map(Player::state));
        (snapshot.title, snapshot.library) =
            (self.scenario.name.clone(), self.scenario.library.name().into());
        (snapshot.time_us, snapshot.iteration) =
            (self.simulation.now() * 1e6, players[0].iteration());
        snapshot.is_simulated = true;
        for mishap in self.simulation.fault_events() {
            let (cause, remedies) = words(&mishap);
            snapshot.ranks[self.rank_of(&mishap) as usize].state =
                HostState::Stuck { cause, remedies };
        }
        snapshot
    }

    fn run(&mut self, players: &mut [Player]) -> End {
        let simulation = self.simulation;
        let (mut unfinished, mut meeting, mut meetings_seen) =
            (players.len(), Vec::<(u64, Time)>::new(), 0);
        let (mut is_over, mut first_failure) = (vec![false; players.len()], None);
        (0..players.len() as u64).for_each(|rank| simulation.wake_at(0.0, rank));
        for (rank, at) in simulation.deaths() {
            simulation.wake_at(at, KILL + u64::from(rank));
        }
        let (mut wake_ups, mut events) = (0u64, 0);
        while unfinished > 0 {
            let Some(token) = simulation.next_wake_up(&mut events) else {
                let since = simulation.now();
                if simulation.break_stall() || self.wake_at_deadline(&mut meeting) {
                    continue;
                }
                return End::Stuck(since);
            };
            wake_ups += 1;
            if token == Simulation::TICK || wake_ups % 1024 == 1 {
                let share = || players[0].share_taken() * simulation.share_finished();
                self.options.progress.iter().for_each(|tell| tell(share()));
            }
            if token == Simulation::TICK || token == Simulation::IDLE {
                self.shoot(players);
                events = self.film.as_ref().map_or(TICK_EVENTS, |film| film.stride);
                match simulation.fault_events().into_iter().find(|mishap| mishap.is_error) {
                    Some(mishap) => return End::Halted(mishap),
                    None => continue,
                }
            }
            let (rank, now) = ((token % KILL) as usize, simulation.now());
            if token == RECALL {
                meeting.drain(..).for_each(|(rank, _)| simulation.wake_at(now, rank));
            }
            if token == RECALL || is_over[rank] {
                continue;
            }
            let (player, mut pause) = (&mut players[rank], Pause::Stepped);
            if token >= KILL {
                let streams =
                    player.die(!self.scenario.library.is_vendor(), Duration::from_secs_f64(now));
                streams.iter().for_each(|&stream| simulation.kill(stream));
                simulation.wake_at(now, RECALL);
                pause = Pause::Finished;
            }
            while pause == Pause::Stepped {
                pause = player.advance(Duration::from_secs_f64(now));
                if player.has_failed() && first_failure.is_none() {
                    first_failure = Some(End::Failed(rank as Rank));
                }
                if let Some(end) = first_failure.take_if(|_| !self.options.plays_out) {
                    return end;
                }
            }
            match pause {
                Pause::Launched(stream) if simulation.backlog(stream) > QUEUE_DEPTH => {
                    simulation.wake_when_drained(stream, QUEUE_DEPTH / 2, token);
                }
                Pause::Launched(_) => simulation.wake_at(now + self.call_time(rank as u32), token),
                Pause::Draining(stream) => simulation.wake_when_drained(stream, 0, token),
                Pause::Meeting => meeting.push((token, now)),
                Pause::Finished | Pause::Stepped => {
                    (unfinished, is_over[rank]) = (unfinished - 1, true)
                }
            }
            let completed = self.stage.rendezvous.completed();
            if std::mem::replace(&mut meetings_seen, completed) != completed {
                simulation.wake_at(now, RECALL);
            }
        }
        first_failure.unwrap_or(End::Finished)
    }

    /// Has the ranks that wait to meet give up, if there are any and they have a deadline.
    fn wake_at_deadline(&self, meeting: &mut Vec<(u64, Time)>) -> bool {
        let timeout = self.contexts[0].config.timeout.filter(|_| !meeting.is_empty());
        let Some(timeout) = timeout else { return false };
        for (rank, since) in meeting.drain(..) {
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

fn words(FaultEvent { symptom, .. }: &FaultEvent) -> (String, Vec<String>) {
    (symptom.cause.clone(), symptom.remedies.iter().map(|&remedy| remedy.into()).collect())
}
