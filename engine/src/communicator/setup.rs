//! Creating and splitting communicators, as a state machine that is polled with the time.
//!
//! Ranks exchange cards, allocate and exchange arenas, send each other probes, and confirm them.
//! Each round ends with the same verdict on every rank, so all go on, all retry with less, or all
//! fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::holdings::{self, Holding, Holdings};
use super::membership::{Card, Membership};
use super::rendezvous::Ticket;
use super::{Communicator, Health, Identity};
use crate::arena::{Layout, Peer};
use crate::config::Transport;
use crate::device::Residence;
use crate::lane::Failure;
use crate::launch::Seat;
use crate::policy::Moment;
use crate::{Error, Rank, Result, require};

/// The most ranks in a communicator.
pub const MAX_RANKS: u32 = 1 << 20;
const _: () = assert!(MAX_RANKS <= 1 << Failure::RANK_BITS);

/// Splits meet under round numbers that creation never reaches.
const FIRST_SPLIT_ROUND: u64 = 1 << 32;

/// Where each rank of a parent goes: its colour, its new rank and the size of its group.
type Placements = Vec<Option<(u32, Rank, u32)>>;

#[derive(Clone)]
struct Attempt {
    members: Arc<Membership>,
    layout: Layout,
    /// How often this transport has been tried with more memory.
    retries: u32,
}

enum Stage {
    Colours(Ticket<Placements>),
    Cards(Ticket<Result<Arc<Membership>>>),
    Arenas(Attempt, Ticket<Result<Arc<Holdings>>>),
    Probes(Attempt, Arc<Holdings>, Arc<[Peer]>, Ticket<Result<()>>),
    Verdicts(Attempt, Option<Box<Communicator>>, Ticket<Result<()>>),
    /// Nothing of the failed attempt is held. Once that is so on all ranks, the next has room.
    Cleared(Attempt, Ticket<Result<()>>),
    Over,
}

pub struct Setup {
    identity: Identity,
    stage: Stage,
    round: u64,
    started: Duration,
    /// This rank's own error in the current round, which says more than the common verdict.
    own_error: Option<Error>,
    /// Why the transport was changed, and why the arena was made smaller.
    concessions: [Option<String>; 2],
}

pub enum Progress {
    Pending,
    Ready(Box<Communicator>),
    /// The rank took part in a split, but chose no colour.
    Excluded,
}

fn verdict<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let blame = |(result, rank): (Result<T>, Rank)| {
        result.map_err(|cause| Error::PeerFailed { rank, cause: Box::new(cause) })
    };
    results.into_iter().zip(0..).map(blame).collect()
}

fn place(choices: Vec<(Option<u32>, i64)>) -> Placements {
    let mut groups = BTreeMap::<u32, Vec<(i64, usize)>>::new();
    for (parent_rank, &(colour, key)) in choices.iter().enumerate() {
        if let Some(colour) = colour {
            groups.entry(colour).or_default().push((key, parent_rank));
        }
    }
    let mut placements = vec![None; choices.len()];
    for (colour, mut members) in groups {
        members.sort_unstable();
        for (&(_, parent_rank), rank) in members.iter().zip(0..) {
            placements[parent_rank] = Some((colour, rank, members.len() as u32));
        }
    }
    placements
}

fn introduce(identity: &Identity) -> Result<Stage> {
    let Identity { id, rank, ranks, world_rank, .. } = *identity;
    let summarise = |cards: Vec<Card>| Membership::new(&cards).map(Arc::new);
    let card = Card::of(&identity.context, world_rank);
    identity.rendezvous.post((id, 0), (rank, ranks), card, summarise).map(Stage::Cards)
}

impl Setup {
    fn new(identity: Identity, stage: Stage, round: u64, started: Duration) -> Self {
        Self { identity, stage, round, started, own_error: None, concessions: [None, None] }
    }

    pub fn create(identity: Identity, now: Duration) -> Result<Self> {
        let Identity { rank, ranks, .. } = identity;
        require!(
            (1..=MAX_RANKS).contains(&ranks),
            "a communicator has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        require!(rank < ranks, "rank {rank} is not one of the {ranks} ranks");
        introduce(&identity).map(|stage| Self::new(identity, stage, 0, now))
    }

    /// `number` counts the parent's splits, which all its ranks make in the same order.
    pub(super) fn split(
        parent: Identity,
        number: u64,
        choice: (Option<u32>, i64),
        now: Duration,
    ) -> Result<Self> {
        let (round, seat) = (FIRST_SPLIT_ROUND + number, (parent.rank, parent.ranks));
        let ticket = parent.rendezvous.post((parent.id, round), seat, choice, place)?;
        Ok(Self::new(parent, Stage::Colours(ticket), round, now))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The first rank that the current round waits for.
    pub fn absentee(&self) -> Option<Rank> {
        match &self.stage {
            Stage::Colours(ticket) => ticket.absentee(),
            Stage::Cards(ticket) => ticket.absentee(),
            Stage::Arenas(_, ticket) => ticket.absentee(),
            Stage::Probes(.., ticket) | Stage::Verdicts(.., ticket) | Stage::Cleared(_, ticket) => {
                ticket.absentee()
            }
            Stage::Over => None,
        }
    }

    fn members(&self) -> Option<Arc<Membership>> {
        match &self.stage {
            Stage::Cards(ticket) => (*ticket.summary()?).clone().ok(),
            Stage::Arenas(attempt, _)
            | Stage::Probes(attempt, ..)
            | Stage::Verdicts(attempt, ..)
            | Stage::Cleared(attempt, _) => Some(attempt.members.clone()),
            Stage::Colours(_) | Stage::Over => None,
        }
    }

    /// After an error the set-up holds nothing.
    pub fn poll(&mut self, now: Duration) -> Result<Progress> {
        let progress = self.take_rounds(now);
        match progress {
            Ok(Progress::Pending) => {}
            Ok(_) => self.stage = Stage::Over,
            Err(_) => self.desert(),
        }
        progress
    }

    /// Peers that already count on this rank fail at once.
    fn desert(&mut self) {
        self.members().iter().for_each(|members| _ = members.deserter.set(self.identity.rank));
        self.stage = Stage::Over;
    }

    fn take_rounds(&mut self, now: Duration) -> Result<Progress> {
        // Read first: a rank that deserts because of a verdict has seen that verdict complete.
        let deserter = self.members().and_then(|members| members.deserter.get().copied());
        loop {
            match self.take_round()? {
                Some(Progress::Pending) => break,
                Some(end) => return Ok(end),
                None => {}
            }
        }
        if let Some(rank) = deserter {
            return Err(Error::Aborted { rank });
        }
        let timeout = self.identity.context.config.timeout;
        let passed = timeout.filter(|&limit| now.saturating_sub(self.started) >= limit);
        match passed.and_then(|after| Some((after, self.absentee()?))) {
            Some((after, rank)) => Err(Error::Timeout { rank, waiter: self.identity.rank, after }),
            None => Ok(Progress::Pending),
        }
    }

    /// Moves on to the next round, or says why not.
    fn take_round(&mut self) -> Result<Option<Progress>> {
        macro_rules! summary {
            ($ticket:expr) => {
                match $ticket.summary() {
                    Some(summary) => summary,
                    None => return Ok(Some(Progress::Pending)),
                }
            };
            ($ticket:expr, $attempt:expr) => {
                match (*summary!($ticket)).clone() {
                    Ok(agreed) => ($attempt.clone(), agreed),
                    Err(error) => {
                        let failed = $attempt.clone();
                        return self.retreat(failed, error).map(|()| None);
                    }
                }
            };
        }
        self.stage = match &mut self.stage {
            Stage::Colours(ticket) => {
                let child = &mut self.identity;
                let Some((colour, rank, ranks)) = summary!(ticket)[child.rank as usize] else {
                    return Ok(Some(Progress::Excluded));
                };
                (child.id, child.rank, child.ranks) =
                    (child.child_id((self.round, colour)), rank, ranks);
                self.round = 0;
                introduce(child)?
            }
            Stage::Cards(ticket) => {
                let members = (*summary!(ticket)).clone()?;
                let may_try = members.peer_access || self.identity.context.policy.probes();
                let on_device = may_try && members.settings.transport != Transport::Host;
                let residence = if on_device { Residence::Device } else { Residence::Host };
                let first = self.attempt(members, residence, 0).expect("a first attempt");
                if self.identity.ranks == 1 {
                    let alone = self.seat(&first, Arc::default(), Arc::default())?;
                    return Ok(Some(Progress::Ready(alone)));
                }
                self.offer(first)?
            }
            Stage::Cleared(attempt, ticket) => {
                let (attempt, ()) = summary!(ticket, attempt);
                self.offer(attempt)?
            }
            Stage::Arenas(attempt, ticket) => {
                let (attempt, holdings) = summary!(ticket, attempt);
                let peers =
                    holdings.reach(&self.identity, &attempt.members, attempt.layout.residence);
                let ticket = self.post(peers.clone().map(drop), drop)?;
                Stage::Probes(attempt, holdings, peers.unwrap_or_default(), ticket)
            }
            Stage::Probes(attempt, holdings, peers, ticket) => {
                let (attempt, ()) = summary!(ticket, attempt);
                let (holdings, peers) = (holdings.clone(), peers.clone());
                let seated = holdings::confirm(&self.identity, &attempt.members, &peers)
                    .and_then(|()| self.seat(&attempt, holdings, peers));
                let ticket = self.post(seated.as_ref().map(drop).map_err(Error::clone), drop)?;
                Stage::Verdicts(attempt, seated.ok(), ticket)
            }
            Stage::Verdicts(attempt, communicator, ticket) => {
                summary!(ticket, attempt);
                let seated = communicator.take().expect("the verdict includes this rank's");
                return Ok(Some(Progress::Ready(seated)));
            }
            Stage::Over => return Err(Error::Invalid("the set-up has already ended".into())),
        };
        Ok(None)
    }

    fn attempt(
        &self,
        members: Arc<Membership>,
        residence: Residence,
        retries: u32,
    ) -> Option<Attempt> {
        let layout =
            Layout { residence, ..self.identity.context.policy.layout(&members, retries)? };
        Some(Attempt { members, layout, retries })
    }

    /// After a common verdict against an attempt, picks the next: less memory, or else host memory.
    fn retreat(&mut self, failed: Attempt, error: Error) -> Result<()> {
        let Attempt { members, layout: Layout { residence, .. }, retries } = failed;
        let reason = match &error {
            Error::PeerFailed { rank, cause } => {
                format!("rank {}: {cause}", members.world_ranks[*rank as usize])
            }
            other => other.to_string(),
        };
        let may_move = self.identity.context.policy.probes()
            && residence == Residence::Device
            && error.root().requested().is_none();
        let leaner = self.attempt(members.clone(), residence, retries + 1);
        let next = if let Some(leaner) = leaner.filter(|_| error.is_memory()) {
            let reason = match error.root() {
                Error::OverBudget { .. } => "the budget is tight".into(),
                _ => reason,
            };
            self.concessions[1] = Some(format!("has fewer channels and smaller chunks ({reason})"));
            leaner
        } else if let Some(moved) = self.attempt(members, Residence::Host, 0).filter(|_| may_move) {
            self.concessions = [Some(format!("falls back to shared host memory ({reason})")), None];
            moved
        } else {
            return Err(self.own_error.take().unwrap_or(error));
        };
        self.stage = Stage::Over;
        self.stage = Stage::Cleared(next, self.post(Ok(()), drop)?);
        Ok(())
    }

    fn offer(&mut self, attempt: Attempt) -> Result<Stage> {
        let Attempt { members, layout, retries } = &attempt;
        let ticket =
            self.post(Holding::new(&self.identity, members, layout, *retries), Holdings::new)?;
        Ok(Stage::Arenas(attempt, ticket))
    }

    fn seat(
        &self,
        Attempt { members, layout, .. }: &Attempt,
        holdings: Arc<Holdings>,
        peers: Arc<[Peer]>,
    ) -> Result<Box<Communicator>> {
        let Identity { rank, ranks, ref context, .. } = self.identity;
        let pool_units = holdings.of_ranks.get(rank as usize).map_or(0, Holding::pool_units);
        let seat = Seat {
            rank,
            layout: *layout,
            peers,
            members: members.clone(),
            one_device: members.topology.ranks_per_device == ranks
                && layout.residence == Residence::Device,
            pool_slabs: pool_units / layout.slab_units(),
            timeout: context.config.timeout,
        };
        let concessions = self.concessions.iter().flatten().cloned().collect();
        let health = Health::new(self.identity.clone(), seat, holdings.clone(), concessions);
        let mut communicator = Box::new(Communicator::new(health, holdings));
        communicator.reserve(Moment::Joined).map(|()| communicator)
    }

    fn post<T: Send + 'static, S: Send + Sync + 'static>(
        &mut self,
        result: Result<T>,
        summarise: fn(Vec<T>) -> S,
    ) -> Result<Ticket<Result<S>>> {
        let Identity { id, rank, ranks, .. } = self.identity;
        self.round += 1;
        self.own_error = result.as_ref().err().cloned();
        let summarise = |results| verdict(results).map(summarise);
        self.identity.rendezvous.post((id, self.round), (rank, ranks), result, summarise)
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        self.desert();
    }
}
