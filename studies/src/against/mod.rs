//! The same sweep on Ringwright and on another library with NCCL's C interface.
//!
//! Both are loaded as a program would load them, and get the same buffers, streams and calls.

mod rank;
mod results;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rank::{Event, RankRecord, RankRunner};
pub use results::Results;
use ringwright_os::Backoff;
use ringwright_runner::LocalDevices;
use ringwright_runtime::internal::NcclLibrary;
use ringwright_runtime::{Backend, config_from_env};
use ringwright_text::BadInput;
use ringwright_types::operation::{Collective, ReduceOp};
use ringwright_types::units::Span;
use ringwright_types::{Rank, Result};
use ringwright_workloads::CallSite;

use crate::bench::Sweep;

/// For one batch or one set-up, unless `RINGWRIGHT_TIMEOUT` says otherwise.
const DEADLINE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One of the two libraries.
struct Side {
    name: String,
    library: NcclLibrary,
    max_ctas: Option<u32>,
}

/// What the ranks of this process share. A rank that hangs keeps it alive.
struct Bench {
    devices: LocalDevices,
    sweep: Sweep,
    sites: Vec<Arc<CallSite>>,
    /// Ringwright, and then the other.
    sides: [Side; 2],
    /// The ranks, of any process, on rank 0's device.
    ranks_per_device: u32,
    barrier: Barrier,
    /// The unique id of the communicator that is being made.
    id: Mutex<Vec<u8>>,
    arrivals: AtomicUsize,
}

impl Bench {
    /// Threads leave a barrier that sleeps tens of microseconds apart, which would count as time.
    fn spin_until_all_arrive(&self) {
        let threads = self.devices.own.len();
        let goal = (self.arrivals.fetch_add(1, Ordering::Relaxed) + 1).next_multiple_of(threads);
        let mut backoff = Backoff::default();
        while self.arrivals.load(Ordering::Relaxed) < goal {
            backoff.pause();
        }
    }
}

/// Refuses what NCCL's interface cannot run, before anything is loaded.
pub fn check(sweep: &Sweep, backend: Backend) -> Result<(), BadInput> {
    let missing = match (sweep.collective, sweep.op, backend) {
        (Collective::Barrier, ..) => "no barrier",
        (_, ReduceOp::PreMulSum, _) => "no built-in premulsum",
        (.., Backend::LevelZero) => "no streams of Level Zero",
        _ => return Ok(()),
    };
    Err(BadInput(format!("--against uses NCCL's interface, which has {missing}")))
}

impl Side {
    fn open(path: &Path) -> Result<Self> {
        let library = NcclLibrary::open(path)?;
        let name = if library.is_ringwright() {
            "Ringwright".into()
        } else {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            format!(
                "{} {}",
                if file.contains("rccl") { "RCCL" } else { "NCCL" },
                library.version()?
            )
        };
        Ok(Self { name, library, max_ctas: None })
    }
}

fn ranks_on_first_device(devices: &LocalDevices) -> Result<u32> {
    let device_of = |rank| {
        let location = devices.context_of(rank).location;
        (location.node, location.device.to_string())
    };
    let own: Vec<_> = devices.own.clone().map(device_of).collect();
    let all = match &devices.job {
        Some(job) => job.collect(&own, None)?.concat(),
        None => own,
    };
    Ok(all.iter().filter(|&device| *device == all[0]).count() as u32)
}

/// `None` in a process that does not report for the job, if all has gone well. After a failure,
/// threads may still be stuck in either library.
pub fn run(
    sweep: &Sweep,
    devices: LocalDevices,
    own_path: &Path,
    other_path: &Path,
    on_loaded: impl FnOnce(),
) -> Result<Option<Results>, BadInput> {
    let workload = sweep.out_of_place_workload(devices.ranks())?;
    devices.refuse_if_too_large(&workload)?;
    // The other comes first, since a bare `libnccl.so.2` would find a Ringwright that is loaded.
    let mut other = Side::open(other_path).map_err(|error| {
        let is_bare = other_path == Path::new("libnccl.so.2");
        let hint = "; give its path, which for PyTorch's own is site-packages/nvidia/nccl/lib/libnccl.so.2";
        BadInput(format!("{error}{}", if is_bare { hint } else { "" }))
    })?;
    let own = Side::open(own_path)?;
    on_loaded();
    if other.library.is_ringwright() {
        other.name = "another Ringwright".into();
    }
    let ranks_per_device = ranks_on_first_device(&devices)?;
    // NCCL hangs unless the blocks of all ranks that share a GPU are resident at once.
    let resident = devices.context_of(devices.own.start).device.capabilities().resident_channels;
    if let Some(resident) = resident
        && ranks_per_device > 2
        && !other.library.is_ringwright()
    {
        other.max_ctas = Some(1 << (resident / ranks_per_device).max(1).ilog2());
    }
    let bench = Arc::new(Bench {
        barrier: Barrier::new(devices.own.len()),
        devices,
        sweep: sweep.clone(),
        sites: workload.sites,
        sides: [own, other],
        ranks_per_device,
        id: Mutex::default(),
        arrivals: AtomicUsize::new(0),
    });
    let job = bench.devices.job.as_ref();
    let records = run_ranks(&bench).and_then(|own| match job {
        Some(job) => {
            job.collect(&own, Some(0)).map(|all| all.concat()).map_err(|error| error.to_string())
        }
        None => Ok(own),
    });
    if let (Err(_), Some(job)) = (&records, job) {
        job.abort();
    }
    Ok((bench.devices.is_reporter() || records.is_err()).then(|| Results::new(&bench, records)))
}

/// The records of this process's ranks in order, or the first failure.
fn run_ranks(bench: &Arc<Bench>) -> Result<Vec<RankRecord>, String> {
    let (sender, events) = mpsc::channel();
    for rank in bench.devices.own.clone() {
        let bench = bench.clone();
        let sender = sender.clone();
        let thread =
            std::thread::Builder::new().spawn(move || RankRunner::run(&bench, rank, &sender));
        thread.map_err(|error| format!("cannot start a thread for rank {rank}: {error}"))?;
    }
    let is_chosen = std::env::var_os("RINGWRIGHT_TIMEOUT").is_some_and(|value| !value.is_empty());
    let chosen = config_from_env().map_err(|error| error.to_string())?.timeout;
    let deadline = if is_chosen { chosen } else { Some(DEADLINE) };
    let mut records: Vec<(Rank, RankRecord)> = Vec::new();
    let mut task = String::from("starting");
    let mut since = Instant::now();
    while records.len() < bench.devices.own.len() {
        match events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Began(next)) => {
                task = next;
                since = Instant::now();
            }
            Ok(Event::Ended(rank, Ok(record))) => records.push((rank, record)),
            Ok(Event::Ended(rank, Err(error))) => {
                return Err(format!("{task}: rank {rank}: {error}"));
            }
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                if let Some(process) = bench.devices.job.as_ref().and_then(|job| job.aborted_by()) {
                    return Err(format!("{task}: process {process} has failed"));
                }
                if let Some(limit) = deadline.filter(|&limit| since.elapsed() >= limit) {
                    return Err(format!("{task}: it has not ended after {}", Span(limit)));
                }
            }
        }
    }
    records.sort_by_key(|(rank, _)| *rank);
    Ok(records.into_iter().map(|(_, record)| record).collect())
}
