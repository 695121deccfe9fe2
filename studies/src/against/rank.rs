//! One rank's thread: it makes communicators in both libraries, and times their calls.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use ringwright_engine::comm::Context;
use ringwright_engine::hal::StreamId;
use ringwright_engine::memory::Allocation;
use ringwright_engine::protocol::MemoryKind;
use ringwright_os::Backoff;
use ringwright_runner::{Data, Prepared};
use ringwright_runtime::internal::{NcclCommunicator, UniqueId};
use ringwright_types::units::Bytes;
use ringwright_types::{Error, Rank, Result};
use ringwright_workloads::{CallSite, GroupPlace};
use serde::{Deserialize, Serialize};

use super::{Bench, Side};
use crate::bench::{REPEATS, usual_iterations};

/// Communicators that are made after the first, to see what each further one costs.
const FURTHER_COMMUNICATORS: u64 = 2;
/// How often a long wait asks the library whether it has failed.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

pub enum Event {
    /// What the ranks now do, in words.
    Began(String),
    Ended(Rank, Result<RankRecord>),
}

/// What one rank has measured of each side.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RankRecord(pub [SideRecord; 2]);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SideRecord {
    pub transport: Option<String>,
    /// By how much the device's free memory fell.
    pub first_bytes: u64,
    pub further_bytes: u64,
    /// One for each size.
    pub cells: Vec<Cell>,
}

/// The times are of one call in each timed batch.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cell {
    pub eager_us: Vec<f64>,
    /// It is empty on the host, where calls end before they return.
    pub graph_us: Vec<f64>,
    pub wrong: u64,
}

pub struct RankRunner<'a> {
    bench: &'a Bench,
    rank: Rank,
    context: &'a Arc<Context>,
    events: &'a Sender<Event>,
    stream: StreamId,
    /// The count of wrong elements.
    counter: Allocation,
}

impl<'a> RankRunner<'a> {
    pub fn run(bench: &'a Bench, rank: Rank, events: &'a Sender<Event>) {
        let mut buffers = None;
        let record = Self::new(bench, rank, events).and_then(|runner| runner.measure(&mut buffers));
        // After a failure, peers' kernels may still use them.
        if record.is_err() {
            std::mem::forget(buffers);
        }
        let _ = events.send(Event::Ended(rank, record));
    }

    fn new(bench: &'a Bench, rank: Rank, events: &'a Sender<Event>) -> Result<Self> {
        let context = bench.devices.context_of(rank);
        bench.devices.make_current(rank)?;
        let stream = context.device.queue().create_stream()?;
        let counter = context.memory.allocate_unlisted(8, MemoryKind::Host)?;
        Ok(Self { bench, rank, context, events, stream, counter })
    }

    fn measure(&self, buffers: &mut Option<Prepared>) -> Result<RankRecord> {
        let Bench { sites, sides, .. } = self.bench;
        let mut record = RankRecord::default();
        let largest = sites.iter().max_by_key(|site| site.calls[0].size);
        let largest = largest.ok_or_else(|| Error::Invalid("a sweep needs a size".into()))?;
        let prepared = self.prepare(largest, buffers)?;
        let mut communicators = Vec::new();
        for (side, record) in sides.iter().zip(&mut record.0) {
            communicators.push(self.open(side, prepared, record)?);
        }
        // The libraries alternate, so that a change of the GPU's clock affects both.
        for site in sites {
            let prepared = self.prepare(site, buffers)?;
            let size = site.calls[0].size;
            for ((side, communicator), record) in
                sides.iter().zip(&communicators).zip(&mut record.0)
            {
                let task = format!("timing {} on {}", Bytes(size), side.name);
                record.cells.push(self.time_size(&task, size, communicator, prepared)?);
            }
        }
        self.barrier("destroying the communicators")?;
        for communicator in communicators {
            communicator.destroy()?;
        }
        self.barrier("ending")?;
        self.context.device.queue().destroy_stream(self.stream);
        Ok(record)
    }

    /// Waits for all ranks' hosts. A driver may wait for all kernels when it allocates or makes a
    /// graph, so no rank does either while another has a call running.
    fn barrier(&self, next_task: &str) -> Result<()> {
        if self.bench.barrier.wait().is_leader() {
            let _ = self.events.send(Event::Began(next_task.into()));
            if let Some(job) = &self.bench.devices.job {
                job.barrier()?;
            }
        }
        self.bench.barrier.wait();
        Ok(())
    }

    fn prepare<'b>(
        &self,
        site: &CallSite,
        buffers: &'b mut Option<Prepared>,
    ) -> Result<&'b Prepared> {
        self.barrier("filling buffers")?;
        *buffers = None;
        let place = GroupPlace { set: 0, rank: self.rank, ranks: self.bench.devices.ranks() };
        let prepared = Prepared::new(self.context, site, place, Data::In(MemoryKind::Device))?;
        Ok(buffers.insert(prepared))
    }

    /// Makes a communicator, and uses it once, since NCCL allocates at the first call.
    fn join(&self, side: &'a Side, prepared: &Prepared) -> Result<NcclCommunicator<'a>> {
        let Bench { devices, id, .. } = self.bench;
        let task = format!("making a communicator of {}", side.name);
        if self.rank == devices.own.start {
            let mut own = Vec::new();
            if self.rank == 0 {
                own = side.library.unique_id()?.0.to_vec();
            }
            *id.lock() = match &devices.job {
                Some(job) => job.collect(&own, None)?.swap_remove(0),
                None => own,
            };
        }
        self.barrier(&task)?;
        let id = id.lock().clone().try_into().map(UniqueId);
        let id = id.map_err(|_| Error::Invalid("the unique id is damaged".into()))?;
        let communicator = side.library.join(id, self.rank, devices.ranks(), side.max_ctas)?;
        self.barrier(&task)?;
        self.call(&communicator, prepared, 1)?;
        self.synchronize(&communicator)?;
        self.barrier(&task)?;
        Ok(communicator)
    }

    fn free_bytes(&self) -> Result<u64> {
        // The first look makes the device give back what earlier buffers had.
        let mut free = 0;
        for _ in 0..2 {
            self.barrier("reading the free memory")?;
            free = self.context.device.allocator().memory_info()?.free;
        }
        self.barrier("reading the free memory")?;
        Ok(free)
    }

    fn open(
        &self,
        side: &'a Side,
        prepared: &Prepared,
        record: &mut SideRecord,
    ) -> Result<NcclCommunicator<'a>> {
        let before = self.free_bytes()?;
        let first = self.join(side, prepared)?;
        let after_first = self.free_bytes()?;
        let further = (0..FURTHER_COMMUNICATORS).map(|_| self.join(side, prepared));
        let further = further.collect::<Result<Vec<_>>>()?;
        let after_all = self.free_bytes()?;
        for communicator in further {
            communicator.destroy()?;
        }
        record.first_bytes = before.saturating_sub(after_first);
        record.further_bytes = after_first.saturating_sub(after_all) / FURTHER_COMMUNICATORS;
        record.transport = first.transport();
        Ok(first)
    }

    fn call(&self, communicator: &NcclCommunicator, prepared: &Prepared, times: u64) -> Result<()> {
        for _ in 0..times {
            // SAFETY: `prepared` outlives every wait for this stream.
            unsafe {
                match &prepared.collectives[..] {
                    [collective] => communicator.enqueue(collective, self.stream),
                    _ => communicator.transfer(&prepared.transfers, self.stream),
                }
            }?;
        }
        Ok(())
    }

    fn synchronize(&self, communicator: &NcclCommunicator) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut next_check = STATUS_INTERVAL;
        while !self.context.device.queue().poll(self.stream)? {
            backoff.pause();
            if backoff.waited() >= next_check {
                next_check += STATUS_INTERVAL;
                communicator.status()?;
            }
        }
        Ok(())
    }

    /// Counts the wrong elements of the output, and then spoils it for the next check.
    fn verify(&self, communicator: &NcclCommunicator, prepared: &Prepared) -> Result<()> {
        self.synchronize(communicator)?;
        communicator.status()?;
        if !self.bench.sweep.check {
            return Ok(());
        }
        for check in prepared.verifications(self.counter.address()) {
            // SAFETY: `prepared` and the counter outlive the wait below.
            unsafe { self.context.device.bench_ops().enqueue(self.stream, check) }?;
        }
        self.synchronize(communicator)
    }

    /// Microseconds for each of the `calls` in `batch`, in each of several runs of it.
    fn time_batches(
        &self,
        task: &str,
        communicator: &NcclCommunicator,
        calls: u64,
        batch: impl Fn() -> Result<()>,
    ) -> Result<Vec<f64>> {
        let mut times = Vec::new();
        for _ in 0..REPEATS {
            self.barrier(task)?;
            self.bench.spin_until_all_arrive();
            let start = Instant::now();
            batch()?;
            self.synchronize(communicator)?;
            times.push(start.elapsed().as_secs_f64() * 1e6 / calls as f64);
        }
        Ok(times)
    }

    fn time_size(
        &self,
        task: &str,
        size: u64,
        communicator: &NcclCommunicator,
        prepared: &Prepared,
    ) -> Result<Cell> {
        let sweep = &self.bench.sweep;
        let device = &self.context.device;
        let calls = sweep.iterations.unwrap_or(usual_iterations(size));
        let batch = || self.call(communicator, prepared, calls);
        // SAFETY: the counter is this rank's own word of host memory.
        unsafe { device.allocator().store_word(self.counter.address(), 0) };
        self.barrier(task)?;
        self.call(communicator, prepared, sweep.warm_up.max(1))?;
        self.verify(communicator, prepared)?;
        let eager_us = self.time_batches(task, communicator, calls, batch)?;
        self.verify(communicator, prepared)?;
        let mut graph_us = Vec::new();
        if device.capabilities().resident_channels.is_some() {
            self.barrier(task)?;
            device.graphs().begin_capture(self.stream)?;
            batch()?;
            let graph = device.graphs().end_capture(self.stream)?;
            let replays = sweep.graph_launches.max(1);
            let replay = || {
                for _ in 0..replays {
                    // SAFETY: the graph uses only `prepared`, which outlives it.
                    unsafe { device.graphs().replay(graph, self.stream) }?;
                }
                Ok(())
            };
            graph_us = self.time_batches(task, communicator, calls * replays, replay)?;
            self.verify(communicator, prepared)?;
            self.barrier(task)?;
            device.graphs().destroy_graph(graph);
        }
        // SAFETY: the counter is this rank's own word of host memory.
        let wrong = unsafe { device.allocator().load_word(self.counter.address()) };
        Ok(Cell { eager_us, graph_us, wrong })
    }
}
