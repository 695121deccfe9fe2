//! Plays one rank of a workload on any device. It never blocks and reads no clock: a driver calls
//! it with the time, on a thread of its own or from the simulator's event loop.

mod buffers;
mod ending;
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

use crate::scenario::{BenchStep, Group, Place, Step, Workload};

/// Is told of each group of calls before it is enqueued.
pub type CallObserver = fn(&Communicator, &[CollArgs], &[P2pArgs]);

/// What the ranks of one performance share.
pub struct Stage<'a> {
    pub workload: &'a Workload,
    pub rendezvous: Arc<Rendezvous>,
    /// Sets the ids of this performance apart from others that meet in the same place.
    pub salt: u128,
    pub options: CommOptions,
    pub on_call: Option<CallObserver>,
    pub data: Data,
    /// A benchmark prepares and verifies by steps of its own, and times no single call.
    pub is_benchmark: bool,
}

/// Why a player has returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    /// It has taken a step that cost the host no time worth counting.
    Stepped,
    /// It has given this stream a kernel or a graph.
    Launched(StreamId),
    /// It waits for this stream to drain.
    Draining(StreamId),
    /// It waits for other ranks' hosts.
    Meeting,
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
    Setup(Box<CommInit>, Arc<Group>, Place),
    Mark(AllGatherRequest<()>),
}

#[derive(Default)]
struct Captured {
    /// The communicators that it uses, and how often it holds each site.
    communicators: Vec<u128>,
    calls: BTreeMap<usize, u64>,
}

pub struct Player<'a> {
    stage: &'a Stage<'a>,
    rank: Rank,
    context: Arc<Context>,
    frames: Vec<Frame<'a>>,
    awaiting: Option<Awaiting>,
    streams: Vec<StreamId>,
    groups: Groups,
    allocations: Vec<(Arc<str>, Allocation)>,
    graphs: BTreeMap<Arc<str>, (GraphId, Captured)>,
    capturing: Option<(StreamId, Captured)>,
    prepared: BTreeMap<usize, Arc<Prepared>>,
    /// Two words for each site: its time and its wrong elements.
    counters: Allocation,
    /// The line of the step in progress.
    line: Option<u32>,
    growth: Growth,
    /// What the rank was doing when it stopped.
    last_state: Option<HostState>,
    record: Record,
}

impl<'a> Player<'a> {
    pub fn new(stage: &'a Stage<'a>, rank: Rank, context: Arc<Context>) -> Result<Self> {
        let (workload, device) = (stage.workload, context.device.clone());
        let counters =
            context.memory.allocate_unlisted(16 * workload.sites.len() as u64, MemoryKind::Host)?;
        (0..counters.bytes()).step_by(8).for_each(|word| unsafe {
            device.allocator().store_word(counters.address() + word, 0)
        });
        let mut player = Self {
            stage,
            rank,
            context,
            frames: vec![Frame { steps: &workload.steps, next: 0, pass: 0, opener: None }],
            awaiting: None,
            streams: Vec::new(),
            groups: Groups::default(),
            allocations: Vec::new(),
            graphs: BTreeMap::new(),
            capturing: None,
            prepared: BTreeMap::new(),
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
            player.streams.push(device.queue().create_stream()?);
        }
        if !stage.is_benchmark {
            player.prepare_all()?;
        }
        Ok(player)
    }

    /// Takes one step. After a failure, the player aborts its communicators and drains.
    pub fn advance(&mut self, now: Duration) -> Pause {
        let result = if self.has_failed() {
            self.groups.iter().for_each(|member| member.communicator.status().abort());
            self.finish(now)
        } else {
            self.play(now)
        };
        result.unwrap_or_else(|error| self.fail(error, now))
    }

    pub fn has_failed(&self) -> bool {
        self.record.fault.is_some()
    }

    pub fn error(&self) -> Option<&Error> {
        self.record.fault.as_ref().map(|fault| &fault.error)
    }

    fn play(&mut self, now: Duration) -> Result<Pause> {
        if self.groups.is_new() {
            self.record.started = now;
            return self.join(&Group::world(self.stage.workload.ranks), now);
        }
        if let Some(pause) = self.continue_waiting(now)? {
            return Ok(pause);
        }
        let Some(frame) = self.frames.last_mut() else { return self.finish(now) };
        let Some(step) = frame.steps.get(frame.next) else {
            self.end_pass()?;
            // A trip to the driver would count as part of a small call.
            return if self.stage.is_benchmark { self.play(now) } else { Ok(Pause::Stepped) };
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

    fn continue_waiting(&mut self, now: Duration) -> Result<Option<Pause>> {
        match &mut self.awaiting {
            None => return Ok(None),
            Some(Awaiting::Mark(ticket)) if ticket.poll()?.is_none() => {
                return self.check_health().map(|()| Some(Pause::Meeting));
            }
            Some(Awaiting::Mark(_)) => self.record.marks.push(now),
            Some(Awaiting::Setup(setup, group, place)) => match setup.poll(now)? {
                InitProgress::Ready(communicator) => {
                    let concessions = communicator.status().fallbacks.iter();
                    for warning in concessions.map(|each| format!("group `{}` {each}", group.name))
                    {
                        if place.rank == 0 && !self.record.warnings.contains(&warning) {
                            self.record.warnings.push(warning);
                        }
                    }
                    self.record.transport.get_or_insert_with(|| communicator.status().transport());
                    self.groups.add(group.clone(), *place, *communicator)
                }
                _ => return Ok(Some(Pause::Meeting)),
            },
        }
        self.awaiting = None;
        Ok(None)
    }

    fn end_pass(&mut self) -> Result<()> {
        let is_loop = |frame: &Frame| matches!(frame.opener, Some(Step::Repeat { .. }));
        let may_grow = !self.stage.is_benchmark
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
    fn drain(&self) -> Result<Option<Pause>> {
        for &stream in &self.streams {
            if !self.context.device.queue().poll(stream)? {
                return Ok(Some(Pause::Draining(stream)));
            }
        }
        if self.has_failed() { Ok(None) } else { self.check_health().map(|()| None) }
    }

    fn check_health(&self) -> Result<()> {
        self.groups.iter().try_for_each(|member| member.communicator.status().check())
    }

    fn finish(&mut self, now: Duration) -> Result<Pause> {
        if let Some(busy) = self.drain()? {
            return Ok(busy);
        }
        self.record.finished = now;
        self.last_state.get_or_insert(HostState::Finished);
        // Peers that still wait for this rank learn that it will never come.
        self.groups.iter().for_each(|member| member.communicator.status().leave());
        Ok(Pause::Finished)
    }

    pub fn record(&self) -> Record {
        let mut record = Record { communicators: self.groups.records(), ..self.record.clone() };
        for (site, words) in record.sites.iter_mut().zip((self.counters.address()..).step_by(16)) {
            [site.nanoseconds, site.wrong] = [words, words + 8]
                .map(|word| unsafe { self.context.device.allocator().load_word(word) });
        }
        record
    }
}

impl Drop for Player<'_> {
    fn drop(&mut self) {
        let device = &self.context.device;
        self.graphs.values().for_each(|(graph, _)| device.graphs().destroy_graph(*graph));
        self.streams.iter().for_each(|&stream| device.queue().destroy_stream(stream));
    }
}
