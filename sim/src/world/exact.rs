//! Exact fidelity: the engine's own lanes run, and each chunk and flag is an event.
//!
//! A link serves chunks first come, first served. A move ends when all its links have served it,
//! and no sooner than the channel itself could move the bytes.

use std::time::Duration;

use ringwright_engine::lane::{Lane, Machine, Turn, Wait};
use ringwright_engine::launch::Seat;
use ringwright_engine::plan::{Path, Place};
use ringwright_engine::{Address, Rank, Result};

use super::events::Event;
use super::{STEP_TIME, World};
use crate::Time;

pub struct Running {
    pub lane: Lane,
    pub stream: usize,
    /// What it waits for, and since when.
    pub blocked: Option<(Wait, Time)>,
}

pub fn gpu_of(seat: &Seat, rank: Rank) -> u32 {
    seat.locations[rank as usize].device as u32
}

/// The world as one lane sees it.
struct View<'a> {
    world: &'a mut World,
    seat: &'a Seat,
}

impl Machine for View<'_> {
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
        let (world, seat) = (&mut *self.world, self.seat);
        let latency = world.fabric.route(gpu_of(seat, seat.rank), gpu_of(seat, peer), |_| {});
        let words = std::array::from_fn(|index| sent.get(index).copied().unwrap_or(0));
        world.events.schedule(
            world.now + latency,
            Event::Arrive { address, words, count: sent.len() as u8 },
        );
    }
}

impl World {
    pub(super) fn store(&mut self, address: Address, value: u64) {
        self.memory.set_word(address, value);
        for lane in self.watchers.remove(&address).unwrap_or_default() {
            self.events.schedule(self.now, Event::Resume(lane));
        }
    }

    pub(super) fn resume(&mut self, id: usize) {
        let Some(mut running) = self.lanes[id].take() else { return };
        let seat = running.lane.seat().clone();
        match running.lane.advance(&mut View { world: self, seat: &seat }) {
            Turn::Move => {
                running.blocked = None;
                let end = self.occupy_links(&running.lane);
                self.events.schedule(end, Event::Resume(id));
                if self.options.moves_bytes {
                    let moved = self.move_bytes(&running.lane);
                    self.note(moved);
                }
            }
            Turn::Blocked(wait) => {
                let since = running
                    .blocked
                    .filter(|(earlier, _)| *earlier == wait)
                    .map_or(self.now, |b| b.1);
                running.blocked = Some((wait, since));
                self.watchers.entry(wait.address).or_default().push(id);
                let deadline =
                    seat.timeout.map_or(Time::INFINITY, |limit| since + limit.as_secs_f64());
                if deadline > self.now {
                    self.next_deadline = self.next_deadline.min(deadline);
                }
            }
            Turn::Finished => {
                self.vacant_lanes.push(id);
                return self.lane_finished(running.stream);
            }
        }
        self.lanes[id] = Some(running);
    }

    /// Lets every waiting lane look for failures and at its deadline.
    pub(super) fn sweep(&mut self) {
        self.next_deadline = Time::INFINITY;
        for id in 0..self.lanes.len() {
            let Some((wait, since)) = self.lanes[id].as_ref().and_then(|running| running.blocked)
            else {
                continue;
            };
            // A lane that is no longer watching has been woken, and must not be resumed twice.
            let Some(watchers) =
                self.watchers.get_mut(&wait.address).filter(|ids| ids.contains(&id))
            else {
                continue;
            };
            watchers.retain(|&watcher| watcher != id);
            let Some(mut running) = self.lanes[id].take() else { continue };
            let seat = running.lane.seat().clone();
            let waited = Duration::from_secs_f64(self.now - since) + Duration::from_micros(1);
            running.lane.watch(&mut View { world: self, seat: &seat }, wait, waited);
            self.lanes[id] = Some(running);
            self.resume(id);
        }
    }

    /// Queues the lane's moves on their links, and returns when the lane may go on.
    fn occupy_links(&mut self, lane: &Lane) -> Time {
        let (seat, fabric) = (lane.seat(), &*self.fabric);
        let own = gpu_of(seat, seat.rank);
        // A flag travels with every word of a packet.
        let is_packet = lane.plan().path == Path::Packet;
        let (mut end, mut handled, mut read_latency) = (self.now, 0.0, 0.0 as Time);
        for (recipe, sources, destinations) in lane.moves() {
            let bytes = recipe.bytes as f64 * if is_packet { 2.0 } else { 1.0 };
            let mut occupy = |link| {
                let load = &mut self.links[link as usize];
                let service = bytes / fabric.rate(link);
                (load.free_at, load.busy) =
                    (load.free_at.max(self.now) + service, load.busy + service);
                end = end.max(load.free_at);
            };
            let mut cross = |place: &Place, incoming: bool| {
                let other = gpu_of(seat, place.rank);
                occupy(fabric.memory_link(other));
                let (from, to) = if incoming { (other, own) } else { (own, other) };
                if from == to { 0.0 } else { fabric.route(from, to, &mut occupy) }
            };
            for source in sources {
                read_latency = read_latency.max(2.0 * cross(source, true));
            }
            for destination in destinations {
                cross(destination, false);
            }
            handled += bytes * (sources.len() + destinations.len()) as f64;
        }
        let channel = self.now + handled / fabric.node_type(own).gpu.channel_rate;
        end.max(channel) + read_latency + if is_packet { STEP_TIME / 4.0 } else { STEP_TIME }
    }

    fn move_bytes(&mut self, lane: &Lane) -> Result<()> {
        for (recipe, sources, destinations) in lane.moves() {
            let sources =
                sources.iter().map(|source| self.memory.bytes(lane.address(source), recipe.bytes));
            let result = recipe.evaluate(sources.collect::<Result<_>>()?);
            destinations.iter().try_for_each(|destination| {
                self.memory.write(lane.address(destination), &result)
            })?;
        }
        Ok(())
    }
}
