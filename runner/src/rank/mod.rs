//! Runs one rank of a workload on any device. It never blocks and reads no clock: a driver calls
//! it with the time, on a thread of its own or from the simulator's event loop.

mod buffers;
mod failure;
mod groups;
mod pattern;
mod record;
mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use buffers::{Data, Prepared, bytes_needed};
use groups::Groups;
pub use record::{Fault, Growth, Method, Record, SiteRecord};
use ringwright_engine::bootstrap::{AllGatherRequest, Rendezvous};
use ringwright_engine::comm::{CollArgs, CommInit, Communicator, Context, InitProgress, P2pArgs};
use ringwright_engine::config::CommOptions;
use ringwright_engine::hal::{GraphId, StreamId};
use ringwright_engine::memory::Allocation;
use ringwright_engine::protocol::MemoryKind;
use ringwright_telemetry::snapshot::HostState;
use ringwright_types::{Error, Rank, Result};
use ringwright_workloads::{BenchStep, Group, GroupPlace, Step, Workload};
use rustc_hash::FxHashMap;

/// Is told of each group of calls before it is enqueued.
pub type CallObserver = fn(&Communicator, &[CollArgs], &[P2pArgs]);

/// What the ranks of one run share.
pub struct RunContext<'a> {
    pub workload: &'a Workload,
    pub rendezvous: Arc<Rendezvous>,
    /// Sets the ids of this run apart from those of others that use the same rendezvous.
    pub salt: u128,
    pub options: CommOptions,
    pub on_call: Option<CallObserver>,
    pub data: Data,
    /// A benchmark prepares and verifies by steps of its own, and times no single call.
    pub is_benchmark: bool,
}

/// Why [`RankRunner::advance`] has returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Yield {
    /// It has taken a step that cost the host no time worth counting.
    Continue,
    /// It has given this stream a kernel or a graph.
    Launched(StreamId),
    /// It waits for this stream to drain.
    Draining(StreamId),
    /// It waits for other ranks' hosts.
    WaitingForPeers,
    Finished,
}

struct Frame<'a> {
    steps: &'a [Step],
    next: usize,
    pass: u64,
    /// The step that opened the frame; `None` for the workload itself.
    opener: Option<&'a Step>,
}

enum Awaiting {
    Setup(Box<CommInit>, Arc<Group>, GroupPlace),
    Mark(AllGatherRequest<()>),
}

#[derive(Default)]
struct Captured {
    /// The communicators that it uses, and how often it holds each site.
    communicators: Vec<u128>,
    calls: BTreeMap<usize, u64>,
}

pub struct RankRunner<'a> {
    run: &'a RunContext<'a>,
    rank: Rank,
    context: Arc<Context>,
    frames: Vec<Frame<'a>>,
    awaiting: Option<Awaiting>,
    streams: Vec<StreamId>,
    groups: Groups,
    allocations: Vec<(Arc<str>, Allocation)>,
    graphs: BTreeMap<Arc<str>, (GraphId, Captured)>,
    capturing: Option<(StreamId, Captured)>,
    prepared: FxHashMap<usize, Arc<Prepared>>,
    /// Two words for each site: its time and its wrong elements.
    counters: Allocation,
    /// The line of the step in progress.
    line: Option<u32>,
    growth: Growth,
    /// What the rank was doing when it stopped.
    last_state: Option<HostState>,
    record: Record,
}

impl<'a> RankRunner<'a> {
    pub fn new(run: &'a RunContext<'a>, rank: Rank, context: Arc<Context>) -> Result<Self> {
        let workload = run.workload;
        let device = context.device.clone();
        let counters =
            context.memory.allocate_unlisted(16 * workload.sites.len() as u64, MemoryKind::Host)?;
        for word in (0..counters.bytes()).step_by(8) {
            // SAFETY: The word lies in `counters`, which is host memory.
            unsafe { device.allocator().store_word(counters.address() + word, 0) };
        }
        let mut runner = Self {
            run,
            rank,
            context,
            frames: vec![Frame { steps: &workload.steps, next: 0, pass: 0, opener: None }],
            awaiting: None,
            streams: Vec::new(),
            groups: Groups::default(),
            allocations: Vec::new(),
            graphs: BTreeMap::new(),
            capturing: None,
            prepared: FxHashMap::default(),
            counters,
            line: None,
            growth: Growth::default(),
            last_state: None,
            record: Record {
                sites: vec![SiteRecord::default(); workload.sites.len()],
                ..Record::default()
            },
        };
        for _ in &workload.streams {
            runner.streams.push(device.queue().create_stream()?);
        }
        if !run.is_benchmark {
            runner.prepare_all()?;
        }
        Ok(runner)
    }

    /// Takes one step. After a failure, the runner aborts its communicators and drains.
    pub fn advance(&mut self, now: Duration) -> Yield {
        let result = if self.has_failed() {
            for member in self.groups.iter() {
                member.communicator.status().abort();
            }
            self.finish(now)
        } else {
            self.step(now)
        };
        result.unwrap_or_else(|error| self.fail(error, now))
    }

    pub fn has_failed(&self) -> bool {
        self.record.fault.is_some()
    }

    pub fn error(&self) -> Option<&Error> {
        self.record.fault.as_ref().map(|fault| &fault.error)
    }

    fn step(&mut self, now: Duration) -> Result<Yield> {
        if self.groups.is_new() {
            self.record.started = now;
            return self.join(&Group::world(self.run.workload.ranks), now);
        }
        if let Some(pause) = self.continue_waiting(now)? {
            return Ok(pause);
        }
        let Some(frame) = self.frames.last_mut() else { return self.finish(now) };
        let Some(step) = frame.steps.get(frame.next) else {
            self.end_pass()?;
            // A trip to the driver would count as part of a small call.
            return if self.run.is_benchmark { self.step(now) } else { Ok(Yield::Continue) };
        };
        if matches!(
            step,
            Step::Sync | Step::Free(_) | Step::Destroy(_) | Step::Bench(BenchStep::Prepare(_))
        ) && let Some(busy) = self.drain()?
        {
            return Ok(busy);
        }
        if let Some(frame) = self.frames.last_mut() {
            frame.next += 1;
        }
        self.line = None;
        self.take(step, now)
    }

    fn continue_waiting(&mut self, now: Duration) -> Result<Option<Yield>> {
        match &mut self.awaiting {
            None => return Ok(None),
            Some(Awaiting::Mark(request)) if request.poll()?.is_none() => {
                return self.check_status().map(|()| Some(Yield::WaitingForPeers));
            }
            Some(Awaiting::Mark(_)) => self.record.marks.push(now),
            Some(Awaiting::Setup(setup, group, place)) => match setup.poll(now)? {
                InitProgress::Ready(communicator) => {
                    for fallback in &communicator.status().fallbacks {
                        let warning = format!("group `{}` {fallback}", group.name);
                        if place.rank == 0 && !self.record.warnings.contains(&warning) {
                            self.record.warnings.push(warning);
                        }
                    }
                    self.record.transport.get_or_insert_with(|| communicator.status().transport());
                    self.groups.add(group.clone(), *place, *communicator)
                }
                _ => return Ok(Some(Yield::WaitingForPeers)),
            },
        }
        self.awaiting = None;
        Ok(None)
    }

    fn end_pass(&mut self) -> Result<()> {
        let is_loop = |frame: &Frame| matches!(frame.opener, Some(Step::Repeat { .. }));
        let may_grow = !self.run.is_benchmark
            && self.frames.iter().position(is_loop) == self.frames.len().checked_sub(1);
        let Some(frame) = self.frames.last_mut() else { return Ok(()) };
        frame.pass += 1;
        if may_grow {
            self.growth = self.growth.after(frame.pass, self.context.memory.totals().all);
        }
        match frame.opener {
            Some(Step::Repeat { times, .. }) if frame.pass < *times => frame.next = 0,
            opener => {
                self.frames.pop();
                if may_grow && self.growth.passes >= 2 {
                    self.record.growth = Some(self.growth);
                }
                if let Some(Step::Capture { name, .. }) = opener {
                    self.end_capture(name)?;
                }
            }
        }
        Ok(())
    }

    /// The share of its steps that the host has taken.
    pub fn share_taken(&self) -> f64 {
        let around = |inner: f64, frame: &Frame| {
            let passes =
                if let Some(Step::Repeat { times, .. }) = frame.opener { *times } else { 1 };
            let within =
                (frame.next as f64 - 1.0 + inner).max(0.0) / frame.steps.len().max(1) as f64;
            (frame.pass as f64 + within) / passes as f64
        };
        self.frames.iter().rev().fold(1.0, around)
    }

    pub fn iteration(&self) -> Option<u64> {
        let outermost =
            self.frames.iter().find(|frame| matches!(frame.opener, Some(Step::Repeat { .. })));
        outermost.map(|frame| frame.pass + 1)
    }

    /// The first busy stream. With none, any communicator's failure shows.
    fn drain(&self) -> Result<Option<Yield>> {
        for &stream in &self.streams {
            if !self.context.device.queue().poll(stream)? {
                return Ok(Some(Yield::Draining(stream)));
            }
        }
        if self.has_failed() { Ok(None) } else { self.check_status().map(|()| None) }
    }

    fn check_status(&self) -> Result<()> {
        for member in self.groups.iter() {
            member.communicator.status().check()?;
        }
        Ok(())
    }

    fn finish(&mut self, now: Duration) -> Result<Yield> {
        if let Some(busy) = self.drain()? {
            return Ok(busy);
        }
        self.record.finished = now;
        self.last_state.get_or_insert(HostState::Finished);
        // Peers that still wait for this rank learn that it will never come.
        for member in self.groups.iter() {
            member.communicator.status().leave();
        }
        Ok(Yield::Finished)
    }

    pub fn record(&self) -> Record {
        let mut record = Record { communicators: self.groups.records(), ..self.record.clone() };
        for (site, words) in record.sites.iter_mut().zip((self.counters.address()..).step_by(16)) {
            let allocator = self.context.device.allocator();
            // SAFETY: `counters` is host memory with two words for each site.
            unsafe {
                site.nanoseconds = allocator.load_word(words);
                site.wrong = allocator.load_word(words + 8);
            }
        }
        record
    }
}

impl Drop for RankRunner<'_> {
    fn drop(&mut self) {
        let device = &self.context.device;
        for (graph, _) in self.graphs.values() {
            device.graphs().destroy_graph(*graph);
        }
        for &stream in self.streams.iter() {
            device.queue().destroy_stream(stream);
        }
    }
}
