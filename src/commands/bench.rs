use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::value_parser;
use ringwright_runner::{LocalDevices, SimOptions};
use ringwright_runtime::Backend;
use ringwright_scenarios::load;
use ringwright_sim::Fidelity;
use ringwright_studies::bench::Sweep;
use ringwright_studies::{against, pairs};
use ringwright_text::BadInput;
use ringwright_types::operation::{Collective, DataType, ReduceOp};
use ringwright_types::units::{KIB, MIB, parse_size};

use crate::output::Progress;
use crate::processes::{Processes, Role};
use crate::{library, output, processes};

const MAX_SIZES: usize = 10_000;

/// Time one collective over a range of sizes, as nccl-tests does
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("target").required(true).args(["scenario", "backend"]),
    group = clap::ArgGroup::new("place").args(["scenario", "processes"]),
    after_help = "Examples:\n  ringwright bench all_reduce --backend host --ranks 2 -b 8 -e 16M -f 2\n  \
                  ringwright bench all_reduce --backend cuda --processes 8 --against nccl\n  \
                  ringwright bench all_gather --scenario two-nodes --sizes 1M,1G -d bf16"
)]
pub struct Arguments {
    /// all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, reduce, gather, scatter,
    /// sendrecv or barrier
    collective: Collective,
    /// Simulate this scenario's cluster and library
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Override one value of the scenario
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "backend")]
    set: Vec<String>,
    /// exact or flow [default: by size]
    #[arg(long, conflicts_with = "backend")]
    fidelity: Option<Fidelity>,
    /// Run on this machine: host, cuda, hip, level-zero or auto
    #[arg(long, value_parser = super::backend)]
    backend: Option<Backend>,
    /// Ranks, each a thread, folded onto the backend's devices [default: one for each process]
    #[arg(long, conflicts_with = "scenario")]
    ranks: Option<u32>,
    #[command(flatten)]
    processes: Processes,
    /// Under a launcher, time each pair of machines at the largest size, and name the slow ones
    #[arg(long, conflicts_with = "scenario")]
    pairs: bool,
    /// Time this library too: `nccl`, `rccl`, or the path of one with NCCL's C interface
    /// [default sizes: 1K to 256M, by factors of 8]
    #[arg(long, value_name = "LIBRARY", conflicts_with_all = ["scenario", "pairs"])]
    against: Option<PathBuf>,
    /// The smallest size [default: 32M, or the largest if that is less]
    #[arg(short = 'b', long, value_parser = parse_size)]
    minbytes: Option<u64>,
    /// The largest size [default: 32M, or the smallest if that is more]
    #[arg(short = 'e', long, value_parser = parse_size)]
    maxbytes: Option<u64>,
    /// The factor from one size to the next [default: 2]
    #[arg(short = 'f', long, value_parser = value_parser!(u64).range(2..=1 << 20))]
    stepfactor: Option<u64>,
    /// Add this many bytes from one size to the next, instead of multiplying
    #[arg(short = 'i', long, value_parser = parse_size, conflicts_with = "stepfactor")]
    stepbytes: Option<u64>,
    /// The sizes themselves, such as 8,1K,1M
    #[arg(long, value_parser = parse_size, value_delimiter = ',', conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<u64>,
    /// The element type
    #[arg(short = 'd', long, default_value = "f32")]
    datatype: DataType,
    /// sum, prod, min, max, avg or premulsum
    #[arg(short = 'o', long, default_value = "sum")]
    op: ReduceOp,
    /// The root, for collectives that have one
    #[arg(short = 'r', long, default_value_t = 0)]
    root: u32,
    /// Calls in a timed batch [default: 200 up to 2M and 10 above; fewer in simulation]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=1_000_000))]
    iters: Option<u64>,
    /// Untimed calls before the first batch
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 5, value_parser = value_parser!(u64).range(..=1_000_000))]
    warmup_iters: u64,
    /// Capture the batch in a graph, and replay it this many times
    #[arg(short = 'G', long, num_args = 0..=1, default_value_t = 0, default_missing_value = "1", value_parser = value_parser!(u64).range(..=1_000_000))]
    cudagraph: u64,
    /// 1 verifies the results, 0 does not [default: 1; in simulation, 0]
    #[arg(short = 'c', long, value_parser = value_parser!(u8).range(0..=1))]
    check: Option<u8>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn sizes(&self) -> Result<Vec<u64>, BadInput> {
        if self.collective == Collective::Barrier {
            return Ok(vec![0]);
        }
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let (usual_first, usual_last, usual_factor) = match self.against {
            Some(_) => (KIB, 256 * MIB, 8),
            None => (32 * MIB, 32 * MIB, 2),
        };
        let first = self.minbytes.unwrap_or(self.maxbytes.unwrap_or(u64::MAX).min(usual_first));
        let last = self.maxbytes.unwrap_or(first.max(usual_last));
        let next = |&size: &u64| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => {
                size.checked_mul(self.stepfactor.unwrap_or(usual_factor)).map(|size| size.max(1))
            }
        };
        let sizes: Vec<_> = std::iter::successors(Some(first), next)
            .take_while(|&size| size <= last)
            .take(MAX_SIZES + 1)
            .collect();
        match sizes.len() {
            0 => Err(BadInput(format!("the smallest size, {first}, is above the largest, {last}"))),
            1..=MAX_SIZES => Ok(sizes),
            _ => Err(BadInput(format!("that step makes more than {MAX_SIZES} sizes"))),
        }
    }
}

pub fn main(arguments: &Arguments) -> Result<bool, BadInput> {
    let sweep = Sweep {
        collective: arguments.collective,
        sizes: arguments.sizes()?,
        data_type: arguments.datatype,
        op: arguments.op,
        root: arguments.root,
        iterations: arguments.iters,
        warm_up: arguments.warmup_iters,
        graph_launches: arguments.cudagraph,
        check: arguments.check != Some(0),
    };
    let results = match (&arguments.scenario, arguments.backend) {
        (Some(path), _) => {
            let progress = Progress::new();
            let options = SimOptions {
                fidelity: arguments.fidelity,
                check: arguments.check == Some(1),
                progress: Some(progress.callback()),
                ..SimOptions::default()
            };
            sweep.simulate(&load(path, &arguments.set)?, &options)?
        }
        (None, Some(backend)) => return measure(arguments, &sweep, backend),
        (None, None) => unreachable!("clap requires one of the two"),
    };
    output::result(&results, arguments.json)?;
    Ok(results.failure.is_none())
}

fn measure(arguments: &Arguments, sweep: &Sweep, backend: Backend) -> Result<bool, BadInput> {
    let role = arguments.processes.role()?;
    let ranks =
        arguments.ranks.or(Some(role.processes()).filter(|&count| count > 1 || arguments.pairs));
    let ranks = ranks
        .ok_or_else(|| BadInput("--backend needs --ranks, --processes or a launcher".into()))?;
    if arguments.against.is_some() {
        against::check(sweep, backend)?;
        set_variables_for_libraries(backend)?;
    }
    let devices = match role {
        Role::Parent(count) if !arguments.pairs => return processes::launch(count, ranks, backend),
        Role::Parent(_) => LocalDevices::open(backend, ranks, None, None)?,
        Role::Worker(launcher) => LocalDevices::open(backend, ranks, None, launcher)?,
    };
    if let Some(other) = &arguments.against {
        return compare(sweep, devices, other, arguments.json);
    }
    if arguments.pairs {
        let Some(results) = pairs::run(sweep, &devices)? else { return Ok(devices.is_whole()) };
        return output::result(&results, arguments.json).map(|()| results.is_healthy());
    }
    let Some(results) = sweep.run(&devices)? else { return Ok(devices.is_whole()) };
    output::result(&results, arguments.json)?;
    Ok(results.failure.is_none())
}

/// The libraries read these, and a process with threads can change them only by starting anew.
fn set_variables_for_libraries(backend: Backend) -> Result<(), BadInput> {
    let wanted = [("RINGWRIGHT_BACKEND", backend.name()), ("NCCL_MULTI_RANK_GPU_ENABLE", "1")];
    if wanted.iter().all(|(name, value)| std::env::var_os(name).is_some_and(|set| set == *value)) {
        return Ok(());
    }
    let restart =
        |program| Command::new(program).args(std::env::args_os().skip(1)).envs(wanted).exec();
    let error = std::env::current_exe().map_or_else(|error| error, restart);
    Err(BadInput(format!("cannot start the benchmark: {error}")))
}

fn compare(
    sweep: &Sweep,
    devices: LocalDevices,
    other: &Path,
    json: bool,
) -> Result<bool, BadInput> {
    let other = match other.to_str() {
        Some("nccl") => PathBuf::from("libnccl.so.2"),
        Some("rccl") => PathBuf::from("librccl.so.1"),
        // The loader would not look for a bare name in this folder.
        _ => std::path::absolute(other).ok().filter(|path| path.exists()).unwrap_or(other.into()),
    };
    let is_reporter = devices.is_reporter();
    let (folder, own) = library::NCCL.unpack()?;
    // The folder goes at once, so that not even a killed process leaves it behind.
    let results = against::run(sweep, devices, &own, &other, || drop(folder))?;
    let Some(results) = results else { return Ok(true) };
    if is_reporter {
        output::result(&results, json)?;
    } else if let Some(failure) = &results.failure {
        output::note(format_args!("error: failed while {failure}"));
    }
    if results.failure.is_some() {
        // A library's exit handlers may wait for calls that will never end.
        signal_hook::low_level::exit(1);
    }
    Ok(results.is_success())
}
