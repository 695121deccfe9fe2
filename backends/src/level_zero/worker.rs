//! One stream's work. Its lanes run on the host, and all the moves that are ready go to the device
//! as one kernel, whose event lets the lanes go on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringwright_engine::protocol::work_queue::ITEM_BYTES;
use ringwright_engine::protocol::{OwnedWorkBatch, WorkQueueLayout};
use ringwright_os::note_work;
use ringwright_types::{Address, Result};

use super::stations::{BUFFER_BYTES, Command, GROUP_SIZE, Lease, Stations};
use crate::host_driven::crew::Crew;
use crate::host_driven::order;
use crate::{host, queues};

/// The stream's own, for launches that send nothing over a network and so need no outbox.
const DESK: WorkQueueLayout =
    WorkQueueLayout { workers: 480, yields_device: false, has_send_bounce: false };
const VERIFYING_GROUPS: u32 = 256;
const _: () = assert!(WorkQueueLayout::item(DESK.workers) <= BUFFER_BYTES);

enum Task {
    Lanes(Crew),
    Copy(Command),
    Verify([u64; 5]),
}

pub struct Worker {
    stations: Arc<Stations>,
    desk: Vec<u64>,
    task: Option<Task>,
    running: Option<Lease>,
    outcome: Result<()>,
}

fn verifying_groups(elements: u64) -> u32 {
    elements.div_ceil(GROUP_SIZE.into()).clamp(1, VERIFYING_GROUPS.into()) as u32
}

impl Task {
    fn prepare(&self, buffer: Address) -> Command {
        match self {
            Self::Lanes(crew) => {
                let places = (buffer..).step_by(ITEM_BYTES as usize);
                Command::Orders(
                    crew.orders().zip(places).map(|(from, to)| order::copy(from, to)).count()
                        as u32,
                )
            }
            Self::Copy(command) => *command,
            Self::Verify(fields) => {
                host::write_words(buffer, &fields[..4]);
                Command::Verify(verifying_groups(fields[2]))
            }
        }
    }

    fn conclude(&self, buffer: Address) {
        match self {
            Self::Lanes(crew) => crew.orders().for_each(order::finish),
            Self::Copy(_) => {}
            &Self::Verify([_, _, elements, _, wrong]) => {
                let counts = (buffer + 32..)
                    .step_by(8)
                    .take((verifying_groups(elements) * GROUP_SIZE) as usize);
                let sum = counts.map(|at| host::word(at).load(Ordering::Acquire)).sum();
                host::word(wrong).fetch_add(sum, Ordering::Relaxed);
            }
        }
    }
}

impl Worker {
    pub fn new(stations: &Arc<Stations>) -> Self {
        Self {
            stations: stations.clone(),
            desk: Vec::new(),
            task: None,
            running: None,
            outcome: Ok(()),
        }
    }
}

/// Has the device do the task's next command, and returns whether it has.
fn carry_out(task: &Task, running: &mut Option<Lease>, stations: &Arc<Stations>) -> Result<bool> {
    let mut lease = match running.take() {
        Some(lease) => lease,
        None => {
            let Some(mut lease) = stations.lease()? else { return Ok(false) };
            lease.submit(task.prepare(lease.buffer()))?;
            lease
        }
    };
    let is_over = lease.is_over()?;
    if is_over {
        task.conclude(lease.buffer())
    } else {
        *running = Some(lease)
    }
    Ok(is_over)
}

impl queues::Worker for Worker {
    type Launch = OwnedWorkBatch;

    fn launch(&mut self, launch: OwnedWorkBatch) {
        let launch = launch.as_batch();
        if self.desk.is_empty() {
            self.desk = vec![0; DESK.bytes() as usize / 8];
        }
        let (at, desk) = match launch.dev_comm.layout.work_queue.filter(|desk| desk.has_send_bounce)
        {
            Some(desk) => (launch.dev_comm.work_queue, desk),
            None => (self.desk.as_mut_ptr().expose_provenance() as Address, DESK),
        };
        self.task = Some(Task::Lanes(Crew::new(&launch, at, desk)));
    }

    fn copy(&mut self, from: Address, to: Address, bytes: u64) {
        self.task = (bytes > 0).then_some(Task::Copy(Command::Copy { from, to, bytes }));
    }

    fn verify(&mut self, fields: [u64; 5]) {
        self.task = Some(Task::Verify(fields));
    }

    fn proceed(&mut self) -> Option<Result<()>> {
        while let Some(task) = &mut self.task {
            if let Task::Lanes(crew) = task
                && self.running.is_none()
            {
                while crew.advance() && !crew.is_at_work() {}
                if crew.is_finished() {
                    break;
                }
                crew.is_at_work().then_some(())?;
            }
            match (carry_out(task, &mut self.running, &self.stations), task) {
                (Ok(false), _) => return None,
                (Ok(true), Task::Lanes(_)) => note_work(),
                (Err(error), Task::Lanes(crew)) => {
                    crew.abandon_orders();
                    self.outcome = Err(error);
                }
                (outcome, _) => (self.task, self.outcome) = (None, outcome.map(drop)),
            }
        }
        self.task = None;
        Some(std::mem::replace(&mut self.outcome, Ok(())))
    }
}
