//! One host stream's work, which the polling thread does itself.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringwright_engine::desk::{self, Desk};
use ringwright_engine::lane::{Lane, Turn};
use ringwright_engine::launch::{HeldLaunch, Launch, Seat};
use ringwright_engine::{Address, Result};

use super::memory::{self, Addresses, Vectors};
use super::{Watched, express};
use crate::backoff::note_work;
use crate::queues;
use crate::stepped::{Booking, order};

#[derive(Clone)]
pub enum Work {
    Lanes(HeldLaunch),
    Steps(Arc<Seat>, Booking),
}

pub struct Worker {
    vectors: Vectors,
    lanes: Vec<Watched>,
    steps: Option<(Arc<Seat>, Range<u32>)>,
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
    pub fn tries_express(&mut self, launch: &Launch) -> bool {
        launch.seat.layout.desk.is_none()
            && express::run(launch, self.vectors, &mut self.scratch.operands)
    }
}

impl queues::Worker for Worker {
    type Launch = Work;

    fn launch(&mut self, work: Work) {
        match work {
            Work::Lanes(launch) if self.tries_express(&launch.borrow()) => {}
            Work::Lanes(launch) => self.lanes.extend(Watched::all(&launch.borrow(), 1)),
            Work::Steps(seat, Booking { ticket, steps }) => {
                memory::write_words(seat.desk + desk::TICKET, &[ticket, 0]);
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
        let seat = lane.seat().clone();
        loop {
            match lane.advance(&seat) {
                Turn::Move => self.move_bytes(lane, vectors),
                turn => return turn == Turn::Finished,
            }
        }
    }

    fn move_bytes(&mut self, lane: &Lane, vectors: Vectors) {
        let (Self { operands, result }, seat) = (self, lane.seat());
        note_work();
        for (recipe, sources, destinations) in lane.moves() {
            let local = destinations.iter().filter(|place| seat.network_to(place.rank).is_none());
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
                let Some(network) = seat.network_to(place.rank) else { continue };
                memory::with_bytes(sent, recipe.bytes, |bytes| {
                    network.put(place.rank, lane.address(place), bytes)
                });
            }
        }
    }

    /// Does what a GPU's workers do. Returns whether the step is over.
    fn work(&mut self, seat: &Seat, step: u32, vectors: Vectors) -> bool {
        let (phase, own) =
            (memory::word(seat.desk + desk::PHASE).load(Ordering::Acquire), 2 * u64::from(step));
        let workers = seat.layout.desk.filter(|_| phase >= own).map_or(0, |desk| desk.workers);
        for at in (0..workers).map(|worker| seat.desk + Desk::order(worker)) {
            if let Some(recipe) = order::read(at, &mut self.operands) {
                vectors.perform(&recipe, &mut self.operands);
                note_work();
                order::finish(at);
            }
        }
        phase > own
    }
}
