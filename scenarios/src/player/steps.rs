//! What each kind of step does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::comm::{CollArgs, CommInit, Communicator, InitArgs};
use ringwright_engine::hal::{BenchOp, StreamId};
use ringwright_engine::memory::ledger::Owner;
use ringwright_engine::protocol::MemoryKind;
use ringwright_types::operation::Collective;
use ringwright_types::{Address, Error, Result};

use super::buffers::Prepared;
use super::{Awaiting, Captured, Data, Frame, Method, Pause, Player};
use crate::scenario;
use crate::scenario::{BenchStep, Group, Site, Step};

/// The id under which a benchmark's ranks meet; no communicator has it.
const MARKS: u128 = 0;

impl<'a> Player<'a> {
    pub(super) fn take(&mut self, step: &'a Step, now: Duration) -> Result<Pause> {
        let device = self.context.device.clone();
        let open = |steps| Frame { steps, next: 0, pass: 0, opener: Some(step) };
        match step {
            Step::Alloc { name, bytes, line } => {
                self.line = Some(*line);
                self.allocations
                    .push((name.clone(), self.context.memory.allocate(Owner::User, name, *bytes)?));
            }
            Step::Free(name) => {
                let newest = self.allocations.iter().rposition(|(known, _)| known == name);
                self.allocations.remove(
                    newest.ok_or_else(|| Error::Invalid(format!("`{name}` is freed twice")))?,
                );
            }
            Step::Group(group) => return self.join(group, now),
            Step::Destroy(name) => self.groups.destroy(name),
            Step::Forget(name) => self.groups.forget(name),
            Step::Repeat { times, steps } => {
                self.frames.extend((*times > 0 && !steps.is_empty()).then(|| open(steps)))
            }
            Step::Only { ranks, steps } => {
                self.frames.extend(ranks.binary_search(&self.rank).ok().map(|_| open(steps)))
            }
            Step::Compute { time, stream } => {
                unsafe {
                    device.bench_ops().enqueue(self.streams[*stream], BenchOp::Delay(*time))
                }?;
                return Ok(self.launched(self.streams[*stream]));
            }
            Step::Call(site) => return self.call(site),
            Step::Capture { stream, steps, .. } => {
                device.graphs().begin_capture(self.streams[*stream])?;
                self.capturing = Some((self.streams[*stream], Captured::default()));
                self.frames.push(open(steps));
            }
            Step::Replay { name, stream } => return self.replay(name, self.streams[*stream]),
            Step::Wait { stream, earlier } => {
                device.queue().stream_wait_stream(self.streams[*earlier], self.streams[*stream])?
            }
            Step::Sync => {}
            Step::Bench(BenchStep::Prepare(site)) => {
                self.prepared.clear();
                self.prepare(site)?;
            }
            Step::Bench(BenchStep::Verify(site)) => self.verify(site)?,
            Step::Bench(BenchStep::Clock) => self.record.marks.push(now),
            Step::Bench(BenchStep::Mark) => {
                let meeting = ringwright_engine::bootstrap::RoundId {
                    comm: MARKS ^ self.stage.salt,
                    number: self.record.marks.len() as u64,
                };
                let ticket = self.stage.rendezvous.all_gather(
                    meeting,
                    ringwright_engine::bootstrap::RankAndSize {
                        rank: self.rank,
                        ranks: self.stage.workload.ranks,
                    },
                    (),
                    drop,
                )?;
                self.awaiting = Some(Awaiting::Mark(ticket));
            }
        }
        Ok(Pause::Stepped)
    }

    fn launched(&self, stream: StreamId) -> Pause {
        if self.capturing.is_some() { Pause::Stepped } else { Pause::Launched(stream) }
    }

    pub(super) fn join(&mut self, group: &Arc<Group>, now: Duration) -> Result<Pause> {
        let Some(place) = group.place(self.rank) else { return Ok(Pause::Stepped) };
        self.line = Some(group.line).filter(|&line| line > 0);
        let identity = InitArgs {
            context: self.context.clone(),
            rendezvous: self.stage.rendezvous.clone(),
            id: self.groups.next_id(group, place.set) ^ self.stage.salt,
            name: group.name.clone(),
            origin: self.line.map(|line| format!("line {line}").into()).unwrap_or_default(),
            world_rank: self.rank,
            rank: place.rank,
            ranks: place.ranks,
            options: self.stage.options,
        };
        self.awaiting =
            Some(Awaiting::Setup(Box::new(CommInit::create(identity, now)?), group.clone(), place));
        Ok(Pause::Stepped)
    }

    fn prepare(&mut self, site: &Site) -> Result<()> {
        if let Some(place) = site.group.place(self.rank) {
            self.prepared.insert(
                site.number,
                Arc::new(Prepared::new(&self.context, site, place, self.stage.data)?),
            );
        }
        Ok(())
    }

    /// Sites that make the same calls on one stream share their buffers.
    pub(super) fn prepare_all(&mut self) -> Result<()> {
        let (mut sites, mut first_alike) = (Vec::new(), HashMap::new());
        scenario::visit(&self.stage.workload.steps, self.rank, &mut |step| {
            if let Step::Call(site) = step {
                sites.push(site);
            }
        });
        for site in sites {
            let first = *first_alike.entry(site.buffer_key()).or_insert(site.number);
            match self.prepared.get(&first).cloned() {
                Some(shared) => drop(self.prepared.insert(site.number, shared)),
                None => self.prepare(site)?,
            }
        }
        Ok(())
    }

    fn counter(&self, site: &Site) -> Address {
        self.counters.address() + 16 * site.number as u64
    }

    fn verify(&self, site: &Site) -> Result<()> {
        let mut checks = self
            .prepared
            .get(&site.number)
            .into_iter()
            .flat_map(|each| each.verifications(self.counter(site) + 8));
        checks.try_for_each(|check| unsafe {
            self.context.device.bench_ops().enqueue(self.streams[site.stream], check)
        })
    }

    fn call(&mut self, site: &Site) -> Result<Pause> {
        // A rank that the group's lists leave out has nothing to do.
        let Some(prepared) = self.prepared.get(&site.number) else { return Ok(Pause::Stepped) };
        let (stream, clock, device) =
            (self.streams[site.stream], self.counter(site), &self.context.device);
        let (is_timed, tag) = (!self.stage.is_benchmark, site.tag(self.iteration()));
        self.line = Some(site.line);
        let communicator = &mut self.groups.named(&site.group.name)?.communicator;
        communicator.tag = tag;
        if let Some(on_call) = self.stage.on_call {
            on_call(communicator, &prepared.collectives, &prepared.transfers);
        }
        if is_timed {
            communicator.move_to(stream)?;
            unsafe { device.bench_ops().enqueue(stream, BenchOp::StartClock(clock)) }?;
        }
        match site.buffer.as_ref().filter(|_| self.stage.data == Data::None) {
            None => unsafe {
                communicator.enqueue_group(&prepared.collectives, &prepared.transfers, stream)
            }?,
            Some(name) => {
                let newest = self.allocations.iter().rfind(|(known, _)| known == name);
                let missing = || Error::Invalid(format!("`{name}` has been freed"));
                let (start, own) =
                    (newest.ok_or_else(missing)?.1.address(), prepared.collectives[0]);
                let (input, output) = own.operation.in_place_offsets(communicator.rank());
                unsafe {
                    communicator.enqueue(
                        &CollArgs { input: start + input, output: start + output, ..own },
                        stream,
                    )
                }?;
            }
        }

        let record = &mut self.record.sites[site.number];
        record.method.get_or_insert_with(|| method(communicator, site));
        match &mut self.capturing {
            None => record.calls += 1,
            Some((_, captured)) => {
                *captured.calls.entry(site.number).or_default() += 1;
                if !captured.communicators.contains(&communicator.id()) {
                    captured.communicators.push(communicator.id());
                }
            }
        }
        if is_timed {
            unsafe { device.bench_ops().enqueue(stream, BenchOp::StopClock(clock)) }?;
            self.verify(site)?;
        }
        Ok(self.launched(stream))
    }

    pub(super) fn end_capture(&mut self, name: &Arc<str>) -> Result<()> {
        let Some((stream, captured)) = self.capturing.take() else { return Ok(()) };
        let device = &self.context.device;
        if let Some((replaced, _)) =
            self.graphs.insert(name.clone(), (device.graphs().end_capture(stream)?, captured))
        {
            device.graphs().destroy_graph(replaced);
        }
        Ok(())
    }

    fn replay(&mut self, name: &str, stream: StreamId) -> Result<Pause> {
        let missing = || Error::Invalid(format!("this rank has not captured `{name}`"));
        let (graph, captured) = self.graphs.get(name).ok_or_else(missing)?;
        for &id in &captured.communicators {
            let communicator = &mut self.groups.with_id(id)?.communicator;
            communicator.status().check()?;
            communicator.move_to(stream)?;
        }
        captured.calls.iter().for_each(|(&site, calls)| self.record.sites[site].calls += calls);
        unsafe { self.context.device.graphs().replay(*graph, stream) }?;
        Ok(Pause::Launched(stream))
    }
}

/// How the site's first call is carried out.
fn method(communicator: &mut Communicator, site: &Site) -> Method {
    let operation = site.calls[0].operation(communicator.ranks());
    let routine = communicator.execution_plan(
        operation,
        (operation.collective == Collective::SendRecv).then_some(Role::Send),
    );
    let falls_back = !communicator.may_go_direct()
        || Communicator::must_stage(&operation, site.calls[0].in_place);
    let plan = routine.plan_for(falls_back);
    let seat = &communicator.status().dev_comm;
    Method {
        algorithm: routine.algorithm,
        path: routine.protocol,
        channels: plan.channels,
        through_host: seat.layout.ranks > 1 && seat.layout.memory_kind == MemoryKind::Host,
        crosses_network: seat.comm_topology.topology.nodes > 1,
    }
}
