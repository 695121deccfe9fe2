//! How a test's ranks wait for each other, be they threads or processes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use ringwright_runtime::{
    Backend, Call, Communicator, CommunicatorId, Config, Device, Launcher, Stream,
};

pub const DEADLINE: Duration = Duration::from_secs(20);

/// A communicator on the host between a test's processes, beside those under test.
pub struct Job {
    pub rank: u32,
    device: Device,
    communicator: Communicator,
    stream: Stream,
}

impl Job {
    pub fn join() -> Self {
        let launcher @ Launcher { rank, ranks, .. } = Launcher::from_env().unwrap().unwrap();
        let id = launcher.share_id(Some(DEADLINE)).unwrap();
        let mut config = Config::default();
        config.timeout = Some(3 * DEADLINE);
        config.pool_bytes = 0;
        let device = Device::open(Backend::Host, 0, config).unwrap();
        let communicator = Communicator::create(&device, id, rank, ranks).unwrap();
        Self { rank, stream: device.stream().unwrap(), device, communicator }
    }

    pub fn wait(&self) {
        self.communicator.enqueue(&self.stream, Call::barrier()).unwrap();
        self.stream.synchronize().unwrap();
    }

    fn of_last_rank(&self, bytes: &[u8]) -> Vec<u8> {
        let buffer = self.device.upload(bytes).unwrap();
        let last = self.communicator.ranks() - 1;
        self.communicator.enqueue(&self.stream, Call::broadcast(&buffer, &buffer, last)).unwrap();
        buffer.to_vec().unwrap()
    }

    pub fn share_id(&self) -> CommunicatorId {
        CommunicatorId::from_bytes(
            self.of_last_rank(&CommunicatorId::new_shared().unwrap()).try_into().unwrap(),
        )
    }

    pub fn agrees_on(&self, bytes: &[u8]) -> bool {
        let mut hasher = DefaultHasher::new();
        bytes.hash(&mut hasher);
        self.of_last_rank(&hasher.finish().to_le_bytes()) == hasher.finish().to_le_bytes()
    }
}

/// Unlike the standard one, it gives up on a rank that has panicked.
pub struct Barrier {
    ranks: u32,
    job: Option<&'static Job>,
    arrivals: Mutex<u32>,
    changed: Condvar,
}

impl Barrier {
    pub fn new(ranks: u32, job: Option<&'static Job>) -> Self {
        Self { ranks, job, arrivals: Mutex::new(0), changed: Condvar::new() }
    }

    pub fn wait(&self) {
        if let Some(job) = self.job {
            return job.wait();
        }
        let mut arrivals = self.arrivals.lock().unwrap();
        *arrivals += 1;
        let full = arrivals.next_multiple_of(self.ranks);
        self.changed.notify_all();
        let waited =
            self.changed.wait_timeout_while(arrivals, DEADLINE, |arrivals| *arrivals < full);
        assert!(!waited.unwrap().1.timed_out(), "another rank's thread never came");
    }
}
