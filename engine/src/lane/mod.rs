//! Runs a job's channels as a polled state machine. The host backend and the simulator drive this
//! code; the GPU kernels follow the same protocol over the same memory layout.

mod failure;
mod greeting;
mod record;
mod slab;

use std::sync::Arc;
use std::time::Duration;

pub use failure::{Cause, Failure};

use crate::arena::{self, IN_POOL, MAILBOX_FLAGS, Mailboxes, Peer, status};
use crate::arithmetic::Recipe;
use crate::launch::{Job, Launch, PoolTable, Seat};
use crate::plan::{Actions, Cursor, Flag, Flow, Move, Path, Place, Plan, Space};
use crate::progress::Awaited;
use crate::{Address, Rank};
use greeting::Contact;
use slab::Slab;

/// On the direct path, the flag that says "I have finished with your buffers".
pub const FAREWELL: u8 = Flow::Inward.filled(0);

const DEPARTURE_DEADLINE: Duration = Duration::from_secs(5);

/// Sequentially consistent access to words of arenas, pools and status blocks.
pub trait Machine {
    fn load(&mut self, address: Address) -> u64;
    fn store(&mut self, address: Address, value: u64);
    /// Atomically changes a word and returns its old value.
    fn update(&mut self, address: Address, change: impl Fn(u64) -> u64) -> u64;
    /// Writes words to a peer. They arrive after the moves that this lane has finished.
    fn send(&mut self, peer: Rank, address: Address, words: &[u64]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The word whose change may end the wait.
    pub address: Address,
    pub peer: Rank,
    pub awaited: Awaited,
}

/// Why a lane stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Carry out [`Lane::moves`], then advance again.
    Move,
    /// Advance again later, and call [`Lane::watch`] if the wait drags on.
    Blocked(Wait),
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    Claim,
    Greet,
    Greetings,
    Step,
    Waits,
    Signals,
    Close,
    Outwait,
    Finished,
}

pub struct Lane {
    seat: Arc<Seat>,
    pools: Arc<PoolTable>,
    job: Job,
    tag: u64,
    channel: u32,
    channel_stride: u32,
    stage: Stage,
    falls_back: bool,
    greeted: bool,
    all_exposed: bool,
    any_exposed: bool,
    /// Whether a wait for greetings has lasted long enough to look at all of them.
    scrutinises: bool,
    steps_done: bool,
    slab: Option<Slab>,
    contacts: Vec<Contact>,
    /// How many of the stage's greetings, flags or departures have been seen.
    position: usize,
    cursor: Cursor,
    actions: Actions,
    /// The wait that the channel's record shows.
    noted_wait: u64,
}

impl Lane {
    /// The lanes of a launch that may have about `lanes` of them.
    pub fn all<'a>(launch: &Launch<'a>, lanes: u32) -> Vec<Self> {
        let of_job = |job: &'a Job| {
            let count = launch.lanes_for(job, lanes);
            (0..count).map(move |channel| Self {
                seat: launch.seat.clone(),
                pools: launch.seat.pools.read().clone(),
                job: job.clone(),
                tag: launch.tag,
                channel,
                channel_stride: count,
                stage: Stage::Open,
                falls_back: job.starts_with_fallback(launch.seat),
                greeted: false,
                all_exposed: false,
                any_exposed: false,
                scrutinises: false,
                steps_done: false,
                slab: None,
                contacts: Vec::new(),
                position: 0,
                cursor: Cursor::default(),
                actions: Actions::default(),
                noted_wait: 0,
            })
        };
        launch.jobs.iter().flat_map(of_job).collect()
    }

    pub fn seat(&self) -> &Arc<Seat> {
        &self.seat
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn channel(&self) -> u32 {
        self.channel
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The plan that is running: the job's own, or its fallback.
    pub fn plan(&self) -> &Plan {
        self.job.routine.plan_for(self.falls_back)
    }

    /// Runs until there are bytes to move or something to wait for.
    pub fn advance(&mut self, machine: &mut impl Machine) -> Turn {
        loop {
            match self.take_stage(machine) {
                Ok(None) => {}
                Ok(Some(Turn::Move)) => {
                    self.note_move(machine);
                    return Turn::Move;
                }
                Ok(Some(turn)) => return turn,
                Err(wait) => {
                    self.note_wait(machine, wait);
                    return Turn::Blocked(wait);
                }
            }
        }
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.position) = (stage, 0);
    }

    fn take_stage(&mut self, machine: &mut impl Machine) -> Result<Option<Turn>, Wait> {
        match self.stage {
            Stage::Open => self.open(machine),
            Stage::Claim => {
                if self.plan().program(self.channel).needs_slab {
                    let wait =
                        |address| Wait { address, peer: self.seat.rank, awaited: Awaited::Slab };
                    self.slab = Some(self.claim_slab(machine).map_err(wait)?);
                }
                self.enter(Stage::Greet);
            }
            Stage::Greet => {
                self.greet(machine);
                self.greeted = true;
                self.enter(Stage::Greetings);
            }
            Stage::Greetings => {
                self.collect_greetings(machine)?;
                if self.stage == Stage::Greetings {
                    self.after_greetings(machine);
                }
            }
            Stage::Step => self.next_step(),
            Stage::Waits => {
                while let Some(&Flag { peer, flag }) = self.actions.waits.get(self.position) {
                    let address = self.own_mailbox(peer) + flag_offset(flag);
                    if machine.load(address) == 0 {
                        return Err(Wait { address, peer, awaited: Awaited::Flag });
                    }
                    machine.store(address, 0);
                    self.position += 1;
                }
                self.enter(Stage::Signals);
                return Ok((!self.actions.moves.is_empty()).then_some(Turn::Move));
            }
            Stage::Signals => {
                self.signal(machine);
                self.enter(if self.steps_done { Stage::Close } else { Stage::Step });
            }
            Stage::Close => self.close(machine),
            Stage::Outwait => {
                self.outwait_contacts(machine)?;
                self.release_slab(machine);
                self.enter(Stage::Finished);
            }
            Stage::Finished => return Ok(Some(Turn::Finished)),
        }
        Ok(None)
    }

    fn open(&mut self, machine: &mut impl Machine) {
        self.list_contacts(machine);
        if !self.seat.peers.is_empty()
            && let Some(failure) =
                Failure::from_word(machine.load(self.seat.own().arena + arena::FAILURE))
        {
            // A device's short cut may have greeted for this lane, and peers then outwait it.
            self.take_leave(machine);
            self.contacts.clear();
            return self.fail(machine, failure, None);
        }
        self.note_opening(machine);
        self.cursor = Cursor::new(self.plan(), self.channel, self.job.partner);
        self.actions.clear();
        (self.greeted, self.steps_done, self.scrutinises) = (false, false, false);
        (self.all_exposed, self.any_exposed) = (self.job.exposed, false);
        self.enter(if self.plan().path == Path::Packet { Stage::Step } else { Stage::Claim });
    }

    fn after_greetings(&mut self, machine: &mut impl Machine) {
        match self.plan().path {
            Path::Direct if !self.all_exposed && self.job.routine.fallback.is_some() => {
                self.take_leave(machine);
                self.falls_back = true;
                self.enter(Stage::Open);
            }
            Path::Staged if self.any_exposed => {
                self.take_leave(machine);
                self.release_slab(machine);
                self.enter(Stage::Open);
            }
            // The step that needed the greetings is already spelled out.
            Path::Packet => self.enter(Stage::Waits),
            _ => self.enter(Stage::Step),
        }
    }

    fn next_step(&mut self) {
        let plan = self.job.routine.plan_for(self.falls_back);
        self.steps_done = !self.cursor.next(plan, &mut self.actions);
        if self.steps_done && plan.path == Path::Direct {
            let farewells =
                self.contacts.iter().map(|contact| Flag { peer: contact.rank, flag: FAREWELL });
            self.actions.signals.extend(farewells);
            return self.enter(Stage::Signals);
        }
        let needs_greetings = !self.greeted && (self.steps_done || self.actions.reads_inbox());
        self.enter(if needs_greetings { Stage::Greet } else { Stage::Waits });
    }

    fn signal(&self, machine: &mut impl Machine) {
        for &Flag { peer, flag } in &self.actions.signals {
            machine.send(peer, self.peer_mailbox(peer) + flag_offset(flag), &[1]);
        }
    }

    fn close(&mut self, machine: &mut impl Machine) {
        // Each farewell that was sent is now awaited in return.
        if !self.actions.signals.is_empty() {
            std::mem::swap(&mut self.actions.signals, &mut self.actions.waits);
            return self.enter(Stage::Waits);
        }
        self.take_leave(machine);
        self.release_slab(machine);
        self.note_closing(machine);
        if self.plan().path == Path::Staged && self.job.routine.mailboxes == Mailboxes::Collective {
            self.mark_finished(machine);
        }
        self.falls_back = self.job.starts_with_fallback(&self.seat);
        self.channel += self.channel_stride;
        self.enter(if self.channel < self.plan().channels { Stage::Open } else { Stage::Finished });
    }

    /// Looks for a reason to stop waiting: a failure here or at the peer, or the deadline.
    /// Returns whether the lane has failed, and so should be advanced.
    pub fn watch(&mut self, machine: &mut impl Machine, wait: Wait, waited: Duration) -> bool {
        if self.stage == Stage::Outwait {
            // A process that is stopped neither leaves nor dies. The slab then stays claimed.
            let gives_up = waited >= DEPARTURE_DEADLINE && !self.seat.members.addresses.is_empty();
            self.stage = if gives_up { Stage::Finished } else { self.stage };
            return gives_up;
        }
        self.note_long_wait(machine, wait);
        let own = self.seat.own();
        let own_words = [own.arena + arena::FAILURE, own.status + status::REQUEST];
        let declared = (own_words.into_iter())
            .find_map(|word| Failure::from_word(machine.load(word)))
            .or_else(|| self.failure_of(machine, wait.peer));
        if declared.is_none()
            && wait.awaited == Awaited::Greeting
            && let Some(failure) = self.failure_of_absent_contact(machine)
        {
            self.fail(machine, failure, None);
            return true;
        }
        // A wait for a slab ends when the channel that holds it does, and that one names a rank.
        let late =
            self.seat.timeout.is_some_and(|limit| waited >= limit && wait.awaited != Awaited::Slab);
        let timeout =
            Failure { cause: Cause::Timeout, culprit: wait.peer, reporter: self.seat.rank };
        self.scrutinises = true;
        let Some(failure) = declared.or(late.then_some(timeout)) else { return false };
        // A peer may have sent what is awaited just before it left.
        if matches!(failure.cause, Cause::Left | Cause::Died)
            && !self.is_still_blocked(machine, wait)
        {
            return false;
        }
        self.fail(machine, failure, None);
        true
    }

    /// What a rank's status block says has gone wrong.
    fn failure_of(&self, machine: &mut impl Machine, rank: Rank) -> Option<Failure> {
        let block = self.peer(rank).status;
        let words = [block + status::FAILURE, block + status::REQUEST];
        words.into_iter().find_map(|word| Failure::from_word(machine.load(word)))
    }

    /// Ends a lane whose moves the device could not carry out. Advance it until it has finished.
    pub fn abandon(&mut self, machine: &mut impl Machine) {
        let rank = self.seat.rank;
        match self.seat.peers.is_empty() {
            true => self.enter(Stage::Finished),
            false => self.fail(
                machine,
                Failure { cause: Cause::Aborted, culprit: rank, reporter: rank },
                None,
            ),
        }
    }

    fn is_still_blocked(&mut self, machine: &mut impl Machine, wait: Wait) -> bool {
        match wait.awaited {
            Awaited::Greeting => self.collect_greetings(machine) == Err(wait),
            // No peer can end it, and its word is a count.
            Awaited::Slab => true,
            _ => machine.load(wait.address) == 0,
        }
    }

    fn fail(
        &mut self,
        machine: &mut impl Machine,
        failure: Failure,
        signatures: Option<[[u64; 2]; 2]>,
    ) {
        self.publish(machine, failure, signatures);
        self.take_leave(machine);
        self.enter(Stage::Outwait);
    }

    pub fn actions(&self) -> &Actions {
        &self.actions
    }

    /// The moves of the current step, which may run in any order.
    pub fn moves(&self) -> impl Iterator<Item = (Recipe, &[Place], &[Place])> {
        let describe = move |each: &Move| {
            let sources = self.actions.sources(each);
            let recipe = Recipe::of(each, sources, self.job.reduction, self.seat.rank);
            (recipe, sources, self.actions.destinations(each))
        };
        self.actions.moves.iter().filter(|each| each.bytes > 0).map(describe)
    }

    pub fn address(&self, place: &Place) -> Address {
        let local = place.rank == self.seat.rank;
        let start = match place.space {
            Space::Input if local => self.job.input,
            Space::Output if local => self.job.output,
            Space::Input => self.contact(place.rank).addresses[0],
            Space::Output => self.contact(place.rank).addresses[1],
            Space::Slab => {
                let word =
                    if local { self.slab_word() } else { self.contact(place.rank).addresses[0] };
                if word & IN_POOL != 0 {
                    self.pools.addresses[place.rank as usize] + (word & !IN_POOL)
                } else {
                    self.peer(place.rank).arena + word
                }
            }
            Space::Inbox { sender } => {
                let sequence = self.contact(if local { sender } else { place.rank }).sequence;
                self.peer(place.rank).arena
                    + self.seat.layout.inbox(self.channel, [sender, place.rank], sequence)
            }
        };
        start + place.offset
    }

    fn contact(&self, rank: Rank) -> &Contact {
        let index = self.contacts.binary_search_by_key(&rank, |contact| contact.rank);
        &self.contacts[index.expect("a plan greets every rank that it reaches")]
    }

    fn peer(&self, rank: Rank) -> Peer {
        self.seat.peers[rank as usize]
    }

    fn own_number(&self, peer: Rank) -> u64 {
        self.seat.layout.mailbox_number(self.job.routine.mailboxes, self.channel, peer)
    }

    fn own_sequence(&self, peer: Rank) -> Address {
        self.seat.own().arena + self.seat.layout.sequence(self.own_number(peer))
    }

    fn own_mailbox(&self, peer: Rank) -> Address {
        self.seat.own().arena + self.seat.layout.mailbox(self.own_number(peer))
    }

    fn peer_mailbox(&self, peer: Rank) -> Address {
        let (layout, set) = (&self.seat.layout, self.job.routine.mailboxes.opposite());
        self.peer(peer).arena
            + layout.mailbox(layout.mailbox_number(set, self.channel, self.seat.rank))
    }
}

fn flag_offset(flag: u8) -> u64 {
    MAILBOX_FLAGS + 8 * u64::from(flag)
}
