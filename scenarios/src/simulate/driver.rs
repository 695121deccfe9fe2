//! Drives every rank's player on one thread, in simulated time.

use std::sync::Arc;
use std::time::Duration;

use ringwright_engine::config::Config;
use ringwright_engine::context::Context;
use ringwright_engine::device::Residence;
use ringwright_engine::topology::Location;
use ringwright_sim::{Fidelity, Options, Simulation, Time};

use super::SimOptions;
use crate::BadInput;
use crate::player::{Data, Pause, Player, Record, Stage};
use crate::report::{Bottleneck, DeviceState, Performance, Timeline};
use crate::scenario::{LaunchMode, Scenario, Workload};

/// The host's time for one launch.
const CALL_TIME: Time = 4.3e-6;
/// Commands on a stream beyond which a launch blocks.
const QUEUE_DEPTH: u64 = 1024;
/// Stands in for "no deadline", so that a simulation still ends and names who waits for whom.
const FOR_EVER: Duration = Duration::from_secs(1 << 27);

/// A context for each rank. Ranks of one process on one GPU share theirs.
fn contexts(scenario: &Scenario, simulation: &Simulation, config: &Config) -> Vec<Arc<Context>> {
    let (per_gpu, separate) =
        (scenario.cluster.ranks_per_gpu, scenario.launch == LaunchMode::ProcessPerGpu);
    let mut contexts: Vec<Arc<Context>> = Vec::new();
    for device in simulation.devices() {
        for sharer in 0..per_gpu {
            let process =
                if separate { contexts.len() as u64 } else { device.info().location.process };
            let location = Location { process, ..device.info().location };
            let shared = contexts.last().filter(|_| sharer > 0 && !separate).cloned();
            contexts.push(shared.unwrap_or_else(|| {
                Context::with(device.clone(), config.clone(), simulation.policy(), location)
            }));
        }
    }
    contexts
}

pub(crate) fn perform(
    scenario: &Scenario,
    workload: &Workload,
    options: &SimOptions,
    fidelity: Fidelity,
    is_benchmark: bool,
) -> Result<Performance, BadInput> {
    if options.check && fidelity == Fidelity::Flow {
        return Err(BadInput("only exact fidelity moves bytes that can be checked".into()));
    }
    let (cluster, mut config) =
        scenario.library.adapt(&scenario.cluster, scenario.configure(Config::default()));
    let processes =
        if scenario.launch == LaunchMode::ProcessPerGpu { cluster.ranks_per_gpu } else { 1 };
    let (&SimOptions { check, seed, records, .. }, faults) = (options, scenario.faults.clone());
    let settings = Options { fidelity, moves_bytes: check, records, processes, faults, seed };
    let simulation = Simulation::new(&cluster, &scenario.library, settings).map_err(BadInput)?;
    let has_deadline = config.timeout.is_some();
    let timeout = *config.timeout.get_or_insert(FOR_EVER);
    let contexts = contexts(scenario, &simulation, &config);
    // A collective's own buffers are never charged to a simulated GPU.
    let data = if options.check { Data::In(Residence::Host) } else { Data::None };
    if options.check {
        crate::run::refuse_if_too_large(
            workload,
            &[("this machine".into(), crate::run::host_memory())],
            false,
        )?;
    }
    let stage = Stage { workload, rendezvous: Arc::default(), data, is_benchmark };
    let players =
        (0..).zip(&contexts).map(|(rank, context)| Player::new(&stage, rank, context.clone()));
    let mut players: Vec<_> =
        players.collect::<Result<_, _>>().map_err(|error| BadInput(error.to_string()))?;
    Driver { scenario, options, simulation: &simulation, stage: &stage, timeout }
        .drive(&mut players);

    let device = |(gpu, sharing): (u32, &[Arc<Context>])| {
        let spec = &simulation.fabric().node_type(gpu).gpu;
        DeviceState::new(
            sharing,
            gpu * cluster.ranks_per_gpu,
            1,
            spec.memory,
            spec.context * u64::from(processes),
        )
    };
    let (history, records) =
        (simulation.take_history(), players.iter().map(Player::record).collect::<Vec<_>>());
    let bottleneck = |site: usize| {
        let times = || {
            records.iter().map(|record: &Record| record.sites[site]).filter(|each| each.calls > 0)
        };
        let (usage, total) = (
            history.usage.get(&(site as u32))?,
            times().map(|each| each.nanoseconds as f64 / 1e9).sum::<f64>(),
        );
        let (link, busy) = usage.busiest().filter(|_| total > 0.0)?;
        Some(Bottleneck::new(
            simulation.fabric().link_name(link),
            busy * times().count() as f64 / total,
            usage.channel_time / total,
        ))
    };
    Ok(Performance {
        bottlenecks: (0..workload.sites.len()).map(bottleneck).collect(),
        timeline: Timeline {
            activities: history.activities,
            memory: history.memory,
            end: simulation.now(),
        },
        simulated: Some((scenario.library.name().into(), fidelity)),
        skipped_passes: 0,
        records,
        devices: (0..).zip(contexts.chunks(cluster.ranks_per_gpu as usize)).map(device).collect(),
        checked: options.check,
        has_deadline,
        setting: cluster.describe(),
    })
}

struct Driver<'a> {
    scenario: &'a Scenario,
    options: &'a SimOptions,
    simulation: &'a Simulation,
    stage: &'a Stage<'a>,
    timeout: Duration,
}

impl Driver<'_> {
    /// Runs until every rank has finished or one has failed.
    fn drive(&self, players: &mut [Player]) {
        let simulation = self.simulation;
        let (mut unfinished, mut meeting, mut meetings_seen) =
            (players.len(), Vec::<(u64, Time)>::new(), 0);
        (0..players.len() as u64).for_each(|rank| simulation.wake_at(0.0, rank));
        let mut wake_ups = 0u64;
        while unfinished > 0 {
            let Some(token) = simulation.next_wake_up() else {
                // Only deadlines are left: those of kernels, then those of ranks that wait to meet.
                if !simulation.break_stall() {
                    assert!(!meeting.is_empty(), "every wait has a deadline");
                    let deadline = |since: Time| since + self.timeout.as_secs_f64() + 1e-3;
                    meeting
                        .drain(..)
                        .for_each(|(rank, since)| simulation.wake_at(deadline(since), rank));
                }
                continue;
            };
            wake_ups += 1;
            if let Some(tell) = self
                .options
                .progress
                .as_ref()
                .filter(|_| token == Simulation::TICK || wake_ups % 1024 == 1)
            {
                tell(players[0].share_taken() * simulation.share_finished());
            }
            if token == Simulation::TICK {
                continue;
            }
            if token == RECALL {
                meeting.drain(..).for_each(|(rank, _)| simulation.wake_at(simulation.now(), rank));
                continue;
            }
            let (player, now) = (&mut players[token as usize], simulation.now());
            let mut pause = Pause::Stepped;
            while pause == Pause::Stepped {
                pause = player.advance(Duration::from_secs_f64(now));
                if player.has_failed() {
                    return;
                }
            }
            match pause {
                Pause::Launched(stream) if simulation.backlog(stream) > QUEUE_DEPTH => {
                    simulation.wake_when_drained(stream, QUEUE_DEPTH / 2, token);
                }
                Pause::Launched(_) => simulation.wake_at(now + self.call_time(token as u32), token),
                Pause::Draining(stream) => simulation.wake_when_drained(stream, 0, token),
                Pause::Meeting => meeting.push((token, now)),
                Pause::Finished | Pause::Stepped => unfinished -= 1,
            }
            let completed = self.stage.rendezvous.completed();
            if std::mem::replace(&mut meetings_seen, completed) != completed {
                simulation.wake_at(now, RECALL);
            }
        }
    }

    /// One thread launches for each of a node's ranks in turn.
    fn call_time(&self, rank: u32) -> Time {
        let per_gpu = self.scenario.cluster.ranks_per_gpu;
        let on_node = self.simulation.fabric().node_type(rank / per_gpu).gpus * per_gpu;
        CALL_TIME
            * f64::from(if self.scenario.launch == LaunchMode::OneThread { on_node } else { 1 })
    }
}

/// The token that has all ranks which wait to meet look again.
const RECALL: u64 = Simulation::TICK - 1;
