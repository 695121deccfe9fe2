//! The processes that run one workload together: how they start, stop each other and report.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use ringwright_engine::bootstrap::Rendezvous;
use ringwright_engine::comm::Context;
use ringwright_runtime::internal::Host;
use ringwright_runtime::{
    Call, Communicator, Config, Device, Launcher, Stream, Transport, config_from_env,
};
use ringwright_types::units::MIB;
use ringwright_types::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Processes may start this far apart, and end this long after the workload's own deadline.
const SLACK: Duration = Duration::from_secs(10);

pub struct Job {
    pub launcher: Launcher,
    id: u128,
    pub rendezvous: Arc<Rendezvous>,
    runs: AtomicU32,
    /// A process aborts this to stop the others, and can still report through `control`.
    abort_signal: Communicator,
    control: Communicator,
    stream: Stream,
    device: Device,
}

impl Job {
    /// Waits for the launcher's other processes.
    pub fn join(launcher: Launcher) -> Result<Self> {
        let mut config = Config::default();
        config.timeout = config_from_env()?.timeout.map(|timeout| 2 * timeout + SLACK);
        config.pool_bytes = MIB;
        config.transport = Transport::Tcp;
        let shared = launcher.share_id(config.timeout)?;
        let device = Device::unwatched(Context::new(Arc::new(Host::default()), config));
        let control = Communicator::create(&device, shared, launcher.rank, launcher.ranks)?;
        let abort_signal = control.shrink(&[])?;
        let (id, rendezvous) = shared.resolve()?;
        let stream = device.stream()?;
        let runs = 0.into();
        Ok(Self { launcher, id, rendezvous, runs, abort_signal, control, stream, device })
    }

    pub fn barrier(&self) -> Result<()> {
        self.control.enqueue(&self.stream, Call::barrier())?;
        self.stream.synchronize()
    }

    /// Waits for all processes, and returns bits that set the next workload's ids apart.
    pub fn start(&self) -> u128 {
        // If one is lost, the abort signal stops the workload and its report says why.
        let _ = self.barrier();
        self.id ^ u128::from(self.runs.fetch_add(1, Ordering::Relaxed) + 1) << 112
    }

    /// Whether no process has been lost.
    pub fn is_whole(&self) -> bool {
        self.control.status().is_ok()
    }

    pub fn abort(&self) {
        self.abort_signal.abort();
    }

    /// The first process that has aborted the job or has ended.
    pub fn aborted_by(&self) -> Option<u32> {
        self.abort_signal.comm_status().first_to_go()
    }

    /// Every process's value, for each process if `root` is `None` and otherwise for that one.
    pub fn collect<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        root: Option<u32>,
    ) -> Result<Vec<T>> {
        let garbled = |error| Error::Invalid(format!("a process's report is garbled: {error}"));
        let mut text = serde_json::to_vec(value).map_err(garbled)?;
        let ranks = self.launcher.ranks as usize;
        let longest = self.device.upload(&[text.len() as u64])?;
        let find_longest = Call::all_reduce(&longest, &longest, ringwright_runtime::Op::Max);
        self.control.enqueue(&self.stream, find_longest)?;
        text.resize(longest.to_vec()?[0] as usize, b' ');
        let receives = root.is_none_or(|root| root == self.launcher.rank);
        let own = self.device.upload(&text)?;
        let all = self.device.zeros::<u8>(if receives { ranks * text.len() } else { 0 })?;
        let call = root.map_or(Call::all_gather(&own, &all), |root| Call::gather(&own, &all, root));
        self.control.enqueue_group(&self.stream, [call, Call::barrier()])?;
        self.stream.synchronize()?;
        let parse = |text| serde_json::from_slice(text).map_err(garbled);
        all.to_vec()?.chunks(text.len()).map(parse).collect()
    }
}
