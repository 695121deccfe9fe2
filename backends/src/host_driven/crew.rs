//! Runs a launch's lanes on the host, and cuts their moves into orders for a device's workers.

use std::sync::Arc;

use ringwright_engine::arithmetic::ReduceCopyArgs;
use ringwright_engine::plan::BufferRef;
use ringwright_engine::protocol::executor::ExecutorEvent;
use ringwright_engine::protocol::work_queue::SEND_BOUNCE_BYTES;
use ringwright_engine::protocol::{DevComm, WorkBatch, WorkQueueLayout};
use ringwright_types::{Address, Rank};

use super::order;
use crate::host;
use crate::host::Addresses;
use crate::timed_executor::Watched;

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

pub struct Crew {
    seat: Arc<DevComm>,
    /// Where the orders and the outboxes are.
    desk: (Address, WorkQueueLayout),
    /// The most bytes in one order.
    piece: u64,
    runners: Vec<Runner>,
    workers: Vec<Worker>,
    idle: Vec<u32>,
    operands: Addresses,
}

impl Crew {
    pub fn new(launch: &WorkBatch, at: Address, desk: WorkQueueLayout) -> Self {
        let runner = |lane| Runner { lane, next: None, unfinished_orders: 0, is_finished: false };
        let runners: Vec<_> = Watched::all(launch, u32::MAX).map(runner).collect();
        // An order takes a trip to the host, so they are as few as keep all workers busy.
        let plans = launch.works.iter().map(|job| job.execution_plan.plan_for(true));
        let in_flight: u64 =
            plans.map(|plan| plan.chunking.chunk_bytes * u64::from(plan.channels)).sum();
        let workers = desk.workers.min(launch.max_blocks);
        let share = if desk.has_send_bounce { 0 } else { in_flight / u64::from(workers) };
        Self {
            seat: launch.dev_comm.clone(),
            desk: (at, desk),
            piece: share.next_multiple_of(128).max(SEND_BOUNCE_BYTES),
            runners,
            workers: (0..workers).map(|_| Worker::default()).collect(),
            idle: (0..workers).rev().collect(),
            operands: Addresses::default(),
        }
    }

    pub fn is_at_work(&self) -> bool {
        self.idle.len() < self.workers.len()
    }

    pub fn is_finished(&self) -> bool {
        self.runners.iter().all(|runner| runner.is_finished)
    }

    /// Those that have been given, and not collected.
    pub fn orders(&self) -> impl Iterator<Item = Address> {
        let busy = (0..).zip(&self.workers).filter(|(_, worker)| worker.runner.is_some());
        busy.map(|(number, _)| self.desk.0 + WorkQueueLayout::item(number))
    }

    /// Returns whether any order was given or finished.
    pub fn advance(&mut self) -> bool {
        let mut has_moved = self.collect();
        for number in 0..self.runners.len() {
            let runner = &mut self.runners[number];
            if runner.next.is_none() && runner.unfinished_orders == 0 && !runner.is_finished {
                match runner.lane.advance(&self.seat) {
                    ExecutorEvent::ReduceCopy => (runner.next, has_moved) = (Some((0, 0)), true),
                    turn => runner.is_finished = turn == ExecutorEvent::Finished,
                }
            }
            self.give_orders(number);
        }
        has_moved
    }

    /// Takes back orders that the device will never carry out, and fails their lanes.
    pub fn abandon_orders(&mut self) {
        self.orders().for_each(order::finish);
        self.workers.fill_with(Worker::default);
        self.idle = (0..self.workers.len() as u32).rev().collect();
        for runner in self.runners.iter_mut().filter(|runner| runner.unfinished_orders > 0) {
            (runner.next, runner.unfinished_orders) = (None, 0);
            runner.lane.abandon(&self.seat);
        }
    }

    fn collect(&mut self) -> bool {
        let (Self { seat, desk: (at, desk), workers, idle, runners, .. }, mut has_any) =
            (self, false);
        for (number, worker) in (0..).zip(workers) {
            let is_done = |_: &mut usize| order::is_done(*at + WorkQueueLayout::item(number));
            let Some(runner) = worker.runner.take_if(is_done) else { continue };
            for (peer, address) in worker.sends.drain(..) {
                host::with_bytes(*at + desk.send_bounce(number), worker.bytes, |bytes| {
                    seat.transport.iter().for_each(|network| network.put(peer, address, bytes));
                });
            }
            runners[runner].unfinished_orders -= 1;
            idle.push(number);
            has_any = true;
        }
        has_any
    }

    /// Cuts the lane's moves into pieces, for as long as workers are idle.
    fn give_orders(&mut self, runner: usize) {
        let Self { seat, desk: (at, desk), piece, workers, idle, runners, operands } = self;
        let Runner { lane, next, unfinished_orders, .. } = &mut runners[runner];
        while let Some((index, offset)) = *next {
            let Some((recipe, sources, destinations)) = lane.reduce_copies().nth(index) else {
                return *next = None;
            };
            let Some(number) = idle.pop() else { return };
            let (worker, bytes) =
                (&mut workers[number as usize], (recipe.bytes - offset).min(*piece));
            let locate = |place| lane.address(place) + offset;
            let is_sent = |place: &&BufferRef| seat.transport_to(place.rank).is_some();
            let (sent, kept) = (
                destinations.iter().filter(is_sent),
                destinations.iter().filter(|to| !is_sent(to)),
            );
            worker.sends.extend(sent.map(|place| (place.rank, locate(place))));
            operands.set(sources.iter().map(locate), kept.map(locate));
            operands
                .destinations
                .extend(worker.sends.first().map(|_| *at + desk.send_bounce(number)));
            order::write(
                *at + WorkQueueLayout::item(number),
                &ReduceCopyArgs { bytes, ..recipe },
                operands,
            );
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
