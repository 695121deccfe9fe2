//! One communicator's launches, from the post of a ticket to the end of the last step.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ringwright_engine::arithmetic::Recipe;
use ringwright_engine::desk::{self, Desk, PIECE};
use ringwright_engine::lane::Turn;
use ringwright_engine::launch::{HeldLaunch, Seat};
use ringwright_engine::{Address, Rank};

use super::order;
use crate::host::{self, Addresses, Watched};

/// How long a step without orders lasts. Giving the device to another process takes longer.
const LINGER: Duration = Duration::from_micros(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Unbooked,
    Waiting,
    Moving,
}

struct Booked {
    launch: HeldLaunch,
    steps: u32,
    is_captured: bool,
}

struct Runner {
    lane: Watched,
    /// The move of the present step that is next to be ordered, and the offset in it.
    next: Option<(usize, u64)>,
    unfinished_orders: u32,
    is_finished: bool,
}

#[derive(Default)]
struct Worker {
    /// The lane whose order it has.
    runner: Option<usize>,
    bytes: u64,
    /// Where its outbox goes when the order is done.
    sends: Vec<(Rank, Address)>,
}

struct Running {
    seat: Arc<Seat>,
    desk: Desk,
    runners: Vec<Runner>,
    phase: u64,
    last_phase: u64,
    idle_since: Option<Instant>,
}

#[derive(Default)]
struct Crew {
    workers: Vec<Worker>,
    idle: Vec<u32>,
    operands: Addresses,
}

pub struct Conductor {
    desk: Address,
    booked: HashMap<u64, Booked>,
    last_ticket: u64,
    running: Option<Running>,
    crew: Crew,
}

impl Conductor {
    pub fn new(seat: &Seat) -> Self {
        let workers = 0..seat.layout.desk.map_or(0, |desk| desk.workers);
        let crew = Crew {
            workers: workers.clone().map(|_| Worker::default()).collect(),
            idle: workers.rev().collect(),
            operands: Addresses::default(),
        };
        Self { desk: seat.desk, booked: HashMap::new(), last_ticket: 0, running: None, crew }
    }

    pub fn book(&mut self, launch: HeldLaunch, steps: u32, is_captured: bool) -> u64 {
        self.last_ticket += 1;
        self.booked.insert(self.last_ticket, Booked { launch, steps, is_captured });
        self.last_ticket
    }

    pub fn retire(&mut self) {
        self.booked.clear();
        self.running = None;
    }

    pub fn advance(&mut self) -> Activity {
        if self.booked.is_empty() && self.running.is_none() {
            return Activity::Unbooked;
        }
        let desk = self.desk;
        let word = |offset| host::word(desk + offset);
        if word(desk::DESERTED).load(Ordering::Acquire) != 0 {
            // Orders may be undone, so no peer must hear that they are done.
            self.retire();
            word(desk::PHASE).store(desk::FINISHED, Ordering::Release);
            return Activity::Unbooked;
        }
        if self.running.is_none() {
            self.start(word(desk::TICKET).load(Ordering::Acquire));
        }
        let Some(running) = &mut self.running else { return Activity::Waiting };
        word(desk::PULSE).fetch_add(1, Ordering::Relaxed);
        let has_moved = running.advance(&mut self.crew);
        if running.runners.iter().all(|runner| runner.is_finished) {
            self.running = None;
            word(desk::PHASE).store(desk::FINISHED, Ordering::Release);
            return Activity::Moving;
        }
        if has_moved { Activity::Moving } else { Activity::Waiting }
    }

    fn start(&mut self, ticket: u64) {
        let Some(Booked { launch, steps, is_captured }) = self.booked.get(&ticket) else { return };
        host::word(self.desk + desk::TICKET).store(0, Ordering::Release);
        let (launch, last_phase) = (launch.borrow(), 2 * u64::from(steps - 1));
        let runner = |lane| Runner { lane, next: None, unfinished_orders: 0, is_finished: false };
        self.running = launch.seat.layout.desk.map(|desk| Running {
            seat: launch.seat.clone(),
            desk,
            runners: Watched::all(&launch, u32::MAX).map(runner).collect(),
            phase: 0,
            last_phase,
            idle_since: None,
        });
        if !is_captured {
            self.booked.remove(&ticket);
        }
    }
}

impl Running {
    /// Returns whether any order was given or finished.
    fn advance(&mut self, crew: &mut Crew) -> bool {
        let mut has_moved = self.collect(crew);
        for number in 0..self.runners.len() {
            let runner = &mut self.runners[number];
            if runner.next.is_none() && runner.unfinished_orders == 0 && !runner.is_finished {
                match runner.lane.advance(&self.seat) {
                    Turn::Move => (runner.next, has_moved) = (Some((0, 0)), true),
                    turn => runner.is_finished = turn == Turn::Finished,
                }
            }
            self.give_orders(number, crew);
        }
        let (is_at_work, is_present) =
            (crew.idle.len() < crew.workers.len(), self.phase.is_multiple_of(2));
        self.idle_since.take_if(|_| is_at_work || has_moved);
        let may_leave = !is_at_work && is_present && self.phase < self.last_phase;
        if is_at_work && !is_present
            || may_leave && self.idle_since.get_or_insert_with(Instant::now).elapsed() >= LINGER
        {
            self.phase += 1;
            host::word(self.seat.desk + desk::PHASE).store(self.phase, Ordering::Release);
        }
        has_moved
    }

    fn collect(&mut self, Crew { workers, idle, .. }: &mut Crew) -> bool {
        let (seat, earlier) = (&self.seat, idle.len());
        for (number, worker) in (0..).zip(workers) {
            let is_done = |_: &mut usize| order::is_done(seat.desk + Desk::order(number));
            let Some(runner) = worker.runner.take_if(is_done) else { continue };
            for (peer, address) in worker.sends.drain(..) {
                host::with_bytes(seat.desk + self.desk.outbox(number), worker.bytes, |bytes| {
                    seat.network.iter().for_each(|network| network.put(peer, address, bytes));
                });
            }
            self.runners[runner].unfinished_orders -= 1;
            idle.push(number);
        }
        idle.len() > earlier
    }

    /// Cuts the lane's moves into pieces, for as long as workers are idle.
    fn give_orders(&mut self, runner: usize, Crew { workers, idle, operands }: &mut Crew) {
        let (seat, Runner { lane, next, unfinished_orders, .. }) =
            (&self.seat, &mut self.runners[runner]);
        while let Some((index, offset)) = *next {
            let Some((recipe, sources, destinations)) = lane.moves().nth(index) else {
                return *next = None;
            };
            let Some(number) = idle.pop() else { return };
            let (worker, bytes) = (&mut workers[number as usize], PIECE.min(recipe.bytes - offset));
            operands.sources.splice(.., sources.iter().map(|place| lane.address(place) + offset));
            operands.destinations.clear();
            for place in destinations {
                match seat.network_to(place.rank) {
                    Some(_) => worker.sends.push((place.rank, lane.address(place) + offset)),
                    None => operands.destinations.push(lane.address(place) + offset),
                }
            }
            operands
                .destinations
                .extend(worker.sends.first().map(|_| seat.desk + self.desk.outbox(number)));
            order::write(seat.desk + Desk::order(number), &Recipe { bytes, ..recipe }, operands);
            (worker.runner, worker.bytes) = (Some(runner), bytes);
            *unfinished_orders += 1;
            *next = Some(if offset + bytes < recipe.bytes {
                (index, offset + bytes)
            } else {
                (index + 1, 0)
            });
        }
    }
}
