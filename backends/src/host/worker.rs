//! One host stream's work, which the polling thread does itself.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringwright_engine::protocol::executor::{ChannelExecutor, ExecutorEvent};
use ringwright_engine::protocol::{
    DevComm, OwnedWorkBatch, WorkBatch, WorkQueueLayout, work_queue,
};
use ringwright_os::note_work;
use ringwright_types::{Address, Result};

use super::memory::{Addresses, Vectors};
use super::{ll_fast_path, memory};
use crate::host_driven::{Booking, order};
use crate::queues;
use crate::timed_executor::Watched;

#[derive(Clone)]
pub enum HostLaunch {
    Lanes(OwnedWorkBatch),
    Steps(Arc<DevComm>, Booking),
}

pub struct Worker {
    vectors: Vectors,
    lanes: Vec<Watched>,
    steps: Option<(Arc<DevComm>, Range<u32>)>,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    operands: Addresses,
    /// Holds a reduction that goes over the network.
    result: Vec<u8>,
}

impl Worker {
    pub fn new(vectors: Vectors) -> Self {
        Self { vectors, lanes: Vec::new(), steps: None, scratch: Scratch::default() }
    }

    /// Returns whether the launch is done.
    pub fn tries_express(&mut self, launch: &WorkBatch) -> bool {
        launch.dev_comm.layout.work_queue.is_none()
            && ll_fast_path::run(launch, self.vectors, &mut self.scratch.operands)
    }
}

impl queues::Worker for Worker {
    type Launch = HostLaunch;

    fn launch(&mut self, work: HostLaunch) {
        match work {
            HostLaunch::Lanes(launch) if self.tries_express(&launch.as_batch()) => {}
            HostLaunch::Lanes(launch) => self.lanes.extend(Watched::all(&launch.as_batch(), 1)),
            HostLaunch::Steps(seat, Booking { ticket, steps }) => {
                memory::write_words(seat.work_queue + work_queue::LAUNCH_ID, &[ticket, 0]);
                self.steps = Some((seat, 0..steps));
            }
        }
    }

    fn copy(&mut self, from: Address, to: Address, bytes: u64) {
        memory::copy(from, to, bytes);
    }

    fn verify(&mut self, [actual, expected, elements, element_bytes, wrong]: [u64; 5]) {
        let found = memory::verify(actual, expected, elements, element_bytes);
        memory::word(wrong).fetch_add(found, Ordering::Relaxed);
    }

    fn proceed(&mut self) -> Option<Result<()>> {
        let Self { vectors, lanes, steps, scratch } = self;
        lanes.retain_mut(|lane| !scratch.run(lane, *vectors));
        steps.take_if(|(seat, Range { start, end })| {
            while start < end && scratch.work(seat, *start, *vectors) {
                *start += 1;
            }
            start == end
        });
        (lanes.is_empty() && steps.is_none()).then_some(Ok(()))
    }
}

impl Scratch {
    /// Returns whether the lane has finished.
    fn run(&mut self, lane: &mut Watched, vectors: Vectors) -> bool {
        let seat = lane.dev_comm().clone();
        loop {
            match lane.advance(&seat) {
                ExecutorEvent::ReduceCopy => self.move_bytes(lane, vectors),
                turn => return turn == ExecutorEvent::Finished,
            }
        }
    }

    fn move_bytes(&mut self, lane: &ChannelExecutor, vectors: Vectors) {
        let (Self { operands, result }, seat) = (self, lane.dev_comm());
        note_work();
        for (recipe, sources, destinations) in lane.reduce_copies() {
            let local = destinations.iter().filter(|place| seat.transport_to(place.rank).is_none());
            let locate = |place| lane.address(place);
            operands.set(sources.iter().map(locate), local.map(locate));
            let is_sent = operands.destinations.len() < destinations.len();
            let mut sent = operands.sources[0];
            if is_sent && !recipe.is_copy() {
                result.resize(result.len().max(recipe.bytes as usize), 0);
                sent = result.as_mut_ptr().expose_provenance() as u64;
                operands.destinations.push(sent);
            }
            vectors.perform(&recipe, operands);
            for place in destinations.iter().filter(|_| is_sent) {
                let Some(network) = seat.transport_to(place.rank) else { continue };
                memory::with_bytes(sent, recipe.bytes, |bytes| {
                    network.put(place.rank, lane.address(place), bytes)
                });
            }
        }
    }

    /// Does what a GPU's workers do. Returns whether the step is over.
    fn work(&mut self, seat: &DevComm, step: u32, vectors: Vectors) -> bool {
        let (phase, own) = (
            memory::word(seat.work_queue + work_queue::PHASE).load(Ordering::Acquire),
            2 * u64::from(step),
        );
        let workers =
            seat.layout.work_queue.filter(|_| phase >= own).map_or(0, |desk| desk.workers);
        for at in (0..workers).map(|worker| seat.work_queue + WorkQueueLayout::item(worker)) {
            if let Some(recipe) = order::read(at, &mut self.operands) {
                vectors.perform(&recipe, &mut self.operands);
                note_work();
                order::finish(at);
            }
        }
        phase > own
    }
}
