//! Streams and graphs, and the bookkeeping that makes asynchronous calls safe.
//!
//! A stream keeps what its calls use alive until it is seen to be idle. Each such resource
//! remembers its last stream, so that another stream, or the host, can wait for it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_engine::comm::{CommStatus, Communicator};
use ringwright_engine::hal;
use ringwright_engine::hal::{GraphId, StreamId};
use ringwright_engine::memory::Allocation;
use ringwright_os::Backoff;
use ringwright_types::require;

use crate::watch::dump;
use crate::watch::watchdog::LONG_WAIT;
use crate::{Device, Result};

pub(crate) enum Held {
    Memory { _allocation: Allocation },
    Communicator(Box<Mutex<Communicator>>, Arc<CommStatus>),
    Graph(GraphId),
}

pub(crate) struct Resource {
    pub held: Held,
    device: Device,
    /// The last stream, and its epoch when it listed this resource.
    last_use: Mutex<(Weak<Queue>, u64)>,
}

impl Resource {
    pub fn new(device: &Device, held: Held) -> Arc<Self> {
        Arc::new(Self { held, device: device.clone(), last_use: Mutex::default() })
    }

    /// Runs `access` while no stream uses the resource.
    pub fn when_idle(&self, access: impl FnOnce(&dyn hal::Device) -> Result<()>) -> Result<()> {
        let last_use = self.last_use.lock();
        if let Some(queue) = pending(&last_use) {
            queue.synchronize()?;
        }
        access(self.device.hal())
    }

    /// Has the last stream let go of what it holds, if it is idle and has no failure to report.
    pub fn release_if_idle(&self) {
        let queue = pending(&self.last_use.lock());
        if let Some(queue) =
            queue.filter(|queue| queue.lists.lock().in_use.iter().all(|each| each.status().is_ok()))
        {
            let _ = queue.is_idle();
        }
    }

    fn status(&self) -> Result<()> {
        match &self.held {
            Held::Communicator(_, status) => status.check().inspect_err(dump::on_failure),
            _ => Ok(()),
        }
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        if let Held::Graph(graph) = self.held {
            self.device.hal().graphs().destroy_graph(graph);
        }
    }
}

/// The stream of a use, unless it has been idle since.
fn pending((queue, epoch): &(Weak<Queue>, u64)) -> Option<Arc<Queue>> {
    queue.upgrade().filter(|queue| queue.epoch.load(Ordering::Acquire) == *epoch)
}

#[derive(Default)]
struct Lists {
    in_use: Vec<Arc<Resource>>,
    captured: Vec<Arc<Resource>>,
}

struct Queue {
    device: Device,
    id: StreamId,
    /// Locked after any resource.
    lists: Mutex<Lists>,
    /// How often the stream has been seen idle.
    epoch: AtomicU64,
    capturing: AtomicBool,
}

impl Queue {
    fn require_live(&self) -> Result<()> {
        require!(
            !self.capturing.load(Ordering::Acquire),
            "a stream cannot be waited for while it is captured"
        );
        Ok(())
    }

    fn is_idle(&self) -> Result<bool> {
        let mut lists = self.lists.lock();
        self.require_live()?;
        if !self.device.hal().queue().poll(self.id)? {
            return Ok(false);
        }
        self.epoch.fetch_add(1, Ordering::Release);
        let finished = std::mem::take(&mut lists.in_use);
        drop(lists);
        for resource in finished.iter() {
            resource.status()?;
        }
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        wait(|| self.is_idle().map(|idle| idle.then_some(())), || "a stream".into())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.device.hal().queue().destroy_stream(self.id);
    }
}

/// Polls until there is a result. Deadlines are the engine's; this only warns.
pub(crate) fn wait<T>(
    mut poll: impl FnMut() -> Result<Option<T>>,
    awaited: impl Fn() -> String,
) -> Result<T> {
    let mut backoff = Backoff::default();
    let mut warned = false;
    loop {
        if let Some(result) = poll()? {
            return Ok(result);
        }
        backoff.pause();
        if !warned && backoff.waited() >= LONG_WAIT {
            tracing::warn!("still waiting for {} after {} s", awaited(), LONG_WAIT.as_secs());
            warned = true;
        }
    }
}

/// An in-order queue of calls on one device. Dropping it waits for them.
pub struct Stream(Arc<Queue>);

impl Device {
    /// A new stream. Ranks that share a device need one each.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self)
    }
}

impl Stream {
    fn new(device: &Device) -> Result<Self> {
        let id = device.hal().queue().create_stream()?;
        let epoch = AtomicU64::new(1);
        let capturing = AtomicBool::new(false);
        Ok(Self(Arc::new(Queue {
            device: device.clone(),
            id,
            lists: Mutex::default(),
            epoch,
            capturing,
        })))
    }

    /// Waits for all calls so far. Fails if a communicator that they used has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Like [`Self::synchronize`], but returns false instead of waiting.
    pub fn is_idle(&self) -> Result<bool> {
        self.0.is_idle()
    }

    /// On CUDA and HIP, the driver's stream, on which a program may enqueue its own kernels.
    pub fn handle(&self) -> u64 {
        self.0.id.0
    }

    /// Records the calls that `record` enqueues on this stream, instead of running them.
    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let lists = self.0.lists.lock();
        require!(!self.0.capturing.load(Ordering::Acquire), "the stream is already being captured");
        self.0.device.hal().graphs().begin_capture(self.0.id)?;
        self.0.capturing.store(true, Ordering::Release);
        drop(lists);
        let recorded = record();
        let graph = self.end_capture();
        recorded.and(graph)
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut lists = self.0.lists.lock();
        let graph = self.0.device.hal().graphs().end_capture(self.0.id);
        let mut resources = std::mem::take(&mut lists.captured);
        self.0.capturing.store(false, Ordering::Release);
        let id = graph?;
        resources.push(Resource::new(&self.0.device, Held::Graph(id)));
        Ok(Graph { id, resources })
    }

    /// Runs `enqueue` once this stream has been ordered after the resources' earlier uses.
    pub(crate) fn submit(
        &self,
        mut resources: Vec<&Arc<Resource>>,
        enqueue: impl FnOnce(StreamId) -> Result<()>,
    ) -> Result<()> {
        let queue = &self.0;
        require!(
            resources.iter().all(|each| each.device.is(&queue.device)),
            "a call's stream, buffers and communicator must be on one device"
        );
        // One order of locking for all threads.
        resources.sort_unstable_by_key(|resource| Arc::as_ptr(resource));
        resources.dedup_by_key(|resource| Arc::as_ptr(resource));
        let mut uses: Vec<_> = resources.iter().map(|resource| resource.last_use.lock()).collect();
        let mut lists = queue.lists.lock();
        if queue.capturing.load(Ordering::Acquire) {
            lists.captured.extend(resources.iter().map(|&resource| resource.clone()));
            return enqueue(queue.id);
        }
        for (&resource, last_use) in resources.iter().zip(&mut uses) {
            match pending(last_use) {
                Some(earlier) if Arc::ptr_eq(&earlier, queue) => continue,
                Some(earlier) => earlier.require_live().and_then(|()| {
                    queue.device.hal().queue().stream_wait_stream(earlier.id, queue.id)
                })?,
                None => {}
            }
            **last_use = (Arc::downgrade(queue), queue.epoch.load(Ordering::Acquire));
            lists.in_use.push(resource.clone());
        }
        enqueue(queue.id)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.0.device.is_inherited() {
            // Its calls are the parent process's.
            return std::mem::forget(self.0.clone());
        }
        if self.0.capturing.load(Ordering::Acquire) {
            drop(self.end_capture());
        }
        // The peers of a thread that has panicked would otherwise be waited for until the deadline.
        if std::thread::panicking() {
            for resource in &self.0.lists.lock().in_use {
                if let Held::Communicator(_, status) = &resource.held {
                    status.abort();
                }
            }
        }
        // A failure stays visible in its communicator's status.
        let _ = self.synchronize();
    }
}

/// Calls recorded by [`Stream::capture`]. It keeps their buffers and communicators alive.
pub struct Graph {
    id: GraphId,
    resources: Vec<Arc<Resource>>,
}

impl Graph {
    /// Enqueues the recorded calls, on the buffers' contents at that time.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        stream.submit(self.resources.iter().collect(), |id| {
            stream.0.require_live()?;
            for resource in &self.resources {
                if let Held::Communicator(communicator, status) = &resource.held {
                    status.check()?;
                    communicator.lock().follow(id);
                }
            }
            // SAFETY: the stream holds the graph's buffers and communicators until it is idle.
            unsafe { stream.0.device.hal().graphs().replay(self.id, id) }
        })
    }
}
