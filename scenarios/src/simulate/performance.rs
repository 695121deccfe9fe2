//! Sets a simulation up, has it driven, and collects the results.

use std::sync::Arc;

use ringwright_engine::comm::Context;
use ringwright_engine::config::Config;
use ringwright_engine::protocol::MemoryKind;
use ringwright_engine::topology::Location;
use ringwright_sim::{Fidelity, SimSettings, Simulation};

use super::SimOptions;
use super::driver::Driver;
use super::film::Film;
use crate::BadInput;
use crate::player::{Data, Player, Record, Stage};
use crate::report::{Books, Bottleneck, DeviceState, Performance, Timeline};
use crate::scenario::{LaunchMode, Scenario, Workload};

/// A context for each rank. Ranks of one process on one GPU share theirs.
fn contexts(scenario: &Scenario, simulation: &Simulation, config: &Config) -> Vec<Arc<Context>> {
    let (per_gpu, separate) =
        (scenario.cluster.ranks_per_gpu, scenario.launch == LaunchMode::ProcessPerGpu);
    let mut contexts: Vec<Arc<Context>> = Vec::new();
    for device in simulation.devices(config) {
        for sharer in 0..per_gpu {
            let process = if separate { contexts.len() as u64 } else { device.location.process };
            let location = Location { process, ..device.location };
            let shared = contexts.last().filter(|_| sharer > 0 && !separate).cloned();
            contexts.push(shared.unwrap_or_else(|| {
                ringwright_engine::comm::ContextDesc { location, ..device.clone() }.build()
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
    let (is_vendor, mut usual) = (scenario.library.is_vendor(), Config::default());
    usual.timeout = usual.timeout.filter(|_| !is_vendor);
    let (cluster, config) = scenario.library.adapt(&scenario.cluster, scenario.configure(usual));
    let processes =
        if scenario.launch == LaunchMode::ProcessPerGpu { cluster.ranks_per_gpu } else { 1 };
    let (&SimOptions { check, seed, records, films, .. }, faults) =
        (options, scenario.faults.clone());
    let settings = SimSettings {
        fidelity,
        moves_bytes: check,
        records: records || films,
        records_snapshots: films,
        processes,
        faults,
        quirks: scenario.quirks.clone(),
        nonblocking: scenario.nonblocking,
        seed,
    };
    let simulation = Simulation::new(&cluster, &scenario.library, settings).map_err(BadInput)?;
    let contexts = contexts(scenario, &simulation, &config);
    // A collective's own buffers are never charged to a simulated GPU.
    let data = if options.check { Data::In(MemoryKind::Host) } else { Data::None };
    if options.check {
        crate::capacity::refuse_if_too_large(
            workload,
            &[(
                "this machine".into(),
                crate::capacity::host_memory(),
                (0..workload.ranks).collect(),
            )],
            false,
        )?;
    }
    let stage = Stage {
        workload,
        rendezvous: Arc::default(),
        salt: 0,
        // A vendor's profile applies the variables itself.
        options: if is_vendor { Default::default() } else { scenario.library.options() },
        on_call: None,
        data,
        is_benchmark,
    };
    let players =
        (0..).zip(&contexts).map(|(rank, context)| Player::new(&stage, rank, context.clone()));
    let mut players: Vec<_> =
        players.collect::<Result<_, _>>().map_err(|error| BadInput(error.to_string()))?;
    let film = films.then(|| Film::new(workload.ranks));
    let mut driver = Driver {
        scenario,
        options,
        simulation: &simulation,
        stage: &stage,
        contexts: &contexts,
        film,
    };
    let (waits, standstill) = driver.drive(&mut players);

    let device = |(gpu, sharing): (u32, &[Arc<Context>])| {
        let spec = &simulation.network().node_type(gpu).gpu;
        let ranks = (gpu * cluster.ranks_per_gpu..).take(sharing.len()).collect();
        let distinct = sharing.chunk_by(Arc::ptr_eq).map(|same| Books::Open(same[0].clone()));
        DeviceState::new(
            ranks,
            distinct.collect(),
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
            simulation.network().link_name(link),
            busy * times().count() as f64 / total,
            usage.channel_time / total,
        ))
    };
    let develop =
        |film: Film| film.develop(&simulation, workload, &history.activities, &scenario.quirks);
    Ok(Performance {
        frames: driver.film.map(develop).unwrap_or_default(),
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
        is_vendor,
        quirks: scenario.quirks.clone(),
        waits,
        standstill,
        setting: cluster.describe(),
        leftovers: if options.plays_out {
            leftovers(players, &contexts, &simulation)
        } else {
            Vec::new()
        },
    })
}

/// Tears the ranks down, and lists what they have failed to give back.
fn leftovers(
    players: Vec<Player>,
    contexts: &[Arc<Context>],
    simulation: &Simulation,
) -> Vec<String> {
    let sum = |of: fn(&Context) -> u64| contexts.iter().map(|context| of(context)).sum::<u64>();
    // A lane that is killed or stopped dead keeps its slab.
    let is_orderly = simulation.deaths().is_empty() && simulation.fault_events().is_empty();
    let claimed =
        if is_orderly { sum(|context| context.pools.bytes_in_use().unwrap_or(0)) } else { 0 };
    drop(players);
    let found = [
        (claimed, "bytes of the pools are still claimed"),
        (sum(|context| context.memory.totals().all), "bytes are still in the ledgers"),
        (simulation.live_blocks() as u64, "blocks have not been freed"),
    ];
    found
        .iter()
        .filter(|each| each.0 > 0)
        .map(|(amount, what)| format!("{amount} {what}"))
        .collect()
}
