//! Exact fidelity: the engine's own executors run, and each chunk and semaphore is an event.

use ringwright_engine::plan::Plan;
use ringwright_engine::protocol::proxy::Command;
use std::time::Duration;

use ringwright_engine::protocol::executor::{ChannelExecutor, ExecutorEvent, SyncMemory, Wait};
use ringwright_engine::protocol::{DevComm, WorkBatch};
use ringwright_types::{Address, Rank, Result};

use super::World;
use super::events::Event;
use crate::Time;
use crate::timing::{Pricing, Wire, on_grid, serve};

pub struct Running {
    pub executor: ChannelExecutor,
    pub stream: usize,
    pub wire: Wire,
    /// When its last move ends, which may be after its signals have gone out.
    pub busy_until: Time,
    /// What it waits for, and since when.
    pub blocked: Option<(Wait, Time)>,
}

/// The world as one executor sees it.
struct View<'a> {
    world: &'a mut World,
    comm: &'a DevComm,
    plan: &'a Plan,
    wire: Wire,
}

impl SyncMemory for View<'_> {
    fn load(&mut self, address: Address) -> u64 {
        self.world.memory.word(address)
    }

    fn store(&mut self, address: Address, value: u64) {
        self.world.store(address, value);
    }

    fn update(&mut self, address: Address, change: impl Fn(u64) -> u64) -> u64 {
        let old = self.load(address);
        if change(old) != old {
            self.store(address, change(old));
        }
        old
    }

    fn send(&mut self, peer: Rank, address: Address, sent: &[u64]) {
        let world = &mut *self.world;
        let comm = self.comm;
        let pricing = Pricing { network: &world.network, comm, wire: self.wire };
        let is_free = sent.len() > 1 && !self.wire.has_handshake;
        let latency = if is_free { 0.0 } else { pricing.latency(comm.rank, peer) };
        let words = std::array::from_fn(|index| sent.get(index).copied().unwrap_or(0));
        world.events.schedule(
            world.now + latency,
            Event::Arrive { address, words, count: sent.len() as u8 },
        );
    }
    fn push(&mut self, command: Command) {
        self.world.push_command(self.comm, self.plan, self.wire, command);
    }

    fn fence(&mut self) {}
}

impl World {
    pub(super) fn store(&mut self, address: Address, value: u64) {
        self.memory.set_word(address, value);
        for executor in self.watchers.remove(&address).unwrap_or_default() {
            self.events.schedule(self.now, Event::Resume(executor));
        }
    }

    pub(super) fn resume(&mut self, id: usize) {
        let Some(mut running) = self.executors[id].take() else { return };
        let comm = running.executor.dev_comm().clone();
        let execution_plan = running.executor.work().execution_plan.clone();
        let plan = execution_plan.plan_for(true);
        match running.executor.poll(&mut View {
            world: self,
            comm: &comm,
            plan,
            wire: running.wire,
        }) {
            ExecutorEvent::ReduceCopy => {
                running.blocked = None;
                let place = (comm.rank, running.executor.channel());
                self.events.schedule_last(self.now, place, Event::Serve(id));
            }
            ExecutorEvent::Blocked(wait) => {
                let since = running
                    .blocked
                    .filter(|(earlier, _)| *earlier == wait)
                    .map_or(self.now, |b| b.1);
                running.blocked = Some((wait, since));
                self.watchers.entry(wait.address).or_default().push(id);
                let deadline = comm.timeout.map_or(Time::INFINITY, |timeout| {
                    since + wait.awaited.limit(timeout).as_secs_f64()
                });
                if deadline > self.now {
                    self.next_deadline = self.next_deadline.min(deadline);
                }
            }
            ExecutorEvent::Finished => {
                self.free_executors.push(id);
                return self.events.schedule(
                    self.now.max(running.busy_until),
                    Event::PartFinished(running.stream),
                );
            }
        }
        self.executors[id] = Some(running);
    }

    pub(super) fn serve(&mut self, id: usize) {
        let Some(mut running) = self.executors[id].take() else { return };
        let end = self.occupy_links(&mut running) + self.noise.step_delay();
        self.events.schedule(end, Event::Resume(id));
        if self.options.moves_bytes {
            let moved = self.move_bytes(&running.executor);
            self.note(moved);
        }
        self.executors[id] = Some(running);
    }

    /// Lets every waiting executor look for failures and at its deadline.
    pub(super) fn sweep_executors(&mut self) {
        for id in 0..self.executors.len() {
            let Some((wait, since)) =
                self.executors[id].as_ref().and_then(|running| running.blocked)
            else {
                continue;
            };
            // An executor that is no longer watching has been woken, and must not be resumed twice.
            let Some(watchers) =
                self.watchers.get_mut(&wait.address).filter(|ids| ids.contains(&id))
            else {
                continue;
            };
            watchers.retain(|&watcher| watcher != id);
            let Some(mut running) = self.executors[id].take() else { continue };
            let comm = running.executor.dev_comm().clone();
            let execution_plan = running.executor.work().execution_plan.clone();
            let plan = execution_plan.plan_for(true);
            let waited = Duration::from_secs_f64(self.now - since) + Duration::from_micros(1);
            running.executor.handle_long_wait(
                &mut View { world: self, comm: &comm, plan, wire: running.wire },
                wait,
                waited,
            );
            self.executors[id] = Some(running);
            self.resume(id);
        }
    }

    /// Queues the executor's moves on their links, and returns when the executor may go on.
    fn occupy_links(&mut self, running: &mut Running) -> Time {
        let executor = &running.executor;
        let mut loads = Vec::new();
        let pricing =
            Pricing { network: &self.network, comm: executor.dev_comm(), wire: running.wire };
        let cost = pricing.price(executor.plan(), executor.actions(), &mut loads);
        let channel_time = f64::from(cost.channel) / f64::from(executor.plan().channels);
        let usage = self.history.usage_of(executor.tag());
        usage.channel_time += channel_time;
        for &(link, _, carrying) in &loads {
            // Flows keep these times only for snapshots.
            let Some(busy) = self.links_busy.get_mut(link as usize) else { break };
            usage.add_step(link, carrying.into(), *busy);
            *busy += f64::from(carrying);
        }
        self.meet_outages(executor.tag(), |link| loads.iter().any(|load| load.0 == link));
        let (release, end) =
            serve(self.now, running.busy_until, cost, &loads, 1.0, &mut self.links_free_at);
        running.busy_until = end;
        release
    }

    pub(super) fn start_executors(&mut self, stream: usize, batch: &WorkBatch) {
        let executors = ChannelExecutor::for_batch(batch, self.executors_of(stream));
        self.streams[stream].running += executors.len();
        for executor in executors {
            let id = self.free_executors.pop().unwrap_or_else(|| {
                self.executors.push(None);
                self.executors.len() - 1
            });
            let wire = Wire::of(&executor.work().execution_plan, executor.dev_comm());
            self.executors[id] =
                Some(Running { executor, stream, wire, busy_until: 0.0, blocked: None });
            self.events.schedule(on_grid(self.now + wire.launch), Event::Resume(id));
        }
    }

    fn move_bytes(&mut self, executor: &ChannelExecutor) -> Result<()> {
        for (args, sources, destinations) in executor.reduce_copies() {
            let sources = sources.iter().map(|source| self.memory.bytes(*source, args.bytes));
            let result = args.evaluate(sources.collect::<Result<_>>()?);
            for destination in destinations.iter() {
                self.memory.write(*destination, &result)?;
            }
        }
        Ok(())
    }
}
