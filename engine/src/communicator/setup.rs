//! Creating and splitting communicators, as a state machine that is polled with the time.
//!
//! Ranks exchange cards, allocate and exchange arenas, then confirm that they reach each other.
//! Each round ends with the same verdict on every rank, so all succeed or all fail.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::Communicator;
use super::membership::{Card, Membership};
use super::rendezvous::{Rendezvous, Ticket};
use crate::arena::{self, Layout, POOL_UNIT, Peer, status};
use crate::context::{Allocation, Context};
use crate::device::{Handle, Residence};
use crate::lane::Failure;
use crate::launch::Seat;
use crate::ledger::Owner;
use crate::{Address, Error, Rank, Result, require};

/// The most ranks in a communicator.
pub const MAX_RANKS: u32 = 1 << 20;
const _: () = assert!(MAX_RANKS <= 1 << Failure::RANK_BITS);

/// Splits meet under round numbers that creation never reaches.
const FIRST_SPLIT_ROUND: u64 = 1 << 32;

/// Who is joining what.
#[derive(Clone)]
pub struct Identity {
    pub context: Arc<Context>,
    pub rendezvous: Arc<Rendezvous>,
    pub id: u128,
    pub name: Arc<str>,
    pub rank: Rank,
    pub ranks: u32,
}

/// One rank's memory. Every rank holds everyone's, because a peer may write to an arena for as
/// long as it is a member.
pub(super) struct Holding {
    pub arena: Allocation,
    _status: Allocation,
    pool: Option<Arc<Allocation>>,
    handles: [Option<Handle>; 3],
}

#[derive(Default)]
pub(super) struct Holdings {
    pub of_ranks: Vec<Holding>,
    /// The addresses as their owners see them.
    exported: Arc<[Peer]>,
}

impl Holding {
    fn peer(&self, address: impl Fn(&Handle) -> Result<Address>) -> Result<Peer> {
        let [arena, pool, status] =
            self.handles.each_ref().map(|each| each.as_ref().map_or(Ok(0), &address));
        Ok(Peer { arena: arena?, pool: pool?, status: status? })
    }
}

impl Holdings {
    fn new(of_ranks: Vec<Holding>) -> Arc<Self> {
        let exported = of_ranks
            .iter()
            .filter_map(|each| each.peer(|handle| Ok(handle.address)).ok())
            .collect();
        Arc::new(Self { of_ranks, exported })
    }
}

/// Where each rank of a parent goes: its colour, its new rank and the size of its group.
type Placements = Vec<Option<(u32, Rank, u32)>>;

enum Stage {
    Colours(Ticket<Placements>),
    Cards(Ticket<Result<Arc<Membership>>>),
    Arenas(Arc<Membership>, Layout, Ticket<Result<Arc<Holdings>>>),
    Verdicts(Option<Box<Communicator>>, Ticket<Result<()>>),
}

pub struct Setup {
    identity: Identity,
    stage: Stage,
    round: u64,
    retries: u32,
    started: Duration,
    /// This rank's own error in the current round, which says more than the common verdict.
    own_error: Option<Error>,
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

impl Identity {
    pub(super) fn owner(&self) -> Owner {
        Owner::Communicator { id: self.id, name: self.name.clone() }
    }

    fn introduce(&self) -> Result<Stage> {
        let card = Card::of(&self.context);
        let summarise = |cards: Vec<Card>| Membership::new(&cards).map(Arc::new);
        self.rendezvous
            .post((self.id, 0), (self.rank, self.ranks), card, summarise)
            .map(Stage::Cards)
    }

    fn allocate(&self, layout: &Layout) -> Result<Holding> {
        let (context, device) = (&self.context, &self.context.device);
        let arena = context.allocate_for_lanes(self.owner(), "arena", layout.bytes())?;
        device.zero(arena.address(), layout.slab())?;
        let status = context.allocate_unlisted(status::BYTES, Residence::Host)?;
        (0..status::BYTES)
            .step_by(8)
            .for_each(|word| device.store_word(status.address() + word, 0));
        let pool = context.pool()?;
        let export =
            |memory: Option<&Allocation>| memory.map(|m| device.export(m.address())).transpose();
        let handles = [export(Some(&arena))?, export(pool.as_deref())?, export(Some(&status))?];
        Ok(Holding { arena, _status: status, pool, handles })
    }

    /// Imports the peers' memory and lists it in this rank's arena, where kernels look it up.
    fn connect(&self, holdings: &Holdings) -> Result<Arc<[Peer]>> {
        let device = &self.context.device;
        if device.info().one_address_space {
            return Ok(holdings.exported.clone());
        }
        let import = |holding: &Holding| holding.peer(|handle| device.import(handle));
        let peers: Arc<[Peer]> = holdings.of_ranks.iter().map(import).collect::<Result<_>>()?;
        let words = peers.iter().flat_map(|peer| [peer.arena, peer.pool, peer.status, 0]);
        let table: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        device.write(peers[self.rank as usize].arena + arena::PEERS, &table)?;
        Ok(peers)
    }

    fn seated(
        &self,
        members: Arc<Membership>,
        layout: Layout,
        holdings: Arc<Holdings>,
    ) -> Result<Box<Communicator>> {
        let own = holdings.of_ranks.get(self.rank as usize);
        let pool_units =
            own.and_then(|own| own.pool.as_ref()).map_or(0, |pool| pool.bytes() / POOL_UNIT - 1);
        let seat = Seat {
            rank: self.rank,
            layout,
            peers: if own.is_some() { self.connect(&holdings)? } else { Arc::default() },
            members: members.clone(),
            one_device: members.topology.ranks_per_device == self.ranks,
            pool_slabs: pool_units as u32 / layout.slab_units(),
            timeout: self.context.config.timeout,
        };
        let mut communicator = Box::new(Communicator::new(self.clone(), members, seat, holdings));
        communicator.reserve(None).map(|()| communicator)
    }
}

impl Setup {
    pub fn create(identity: Identity, now: Duration) -> Result<Self> {
        let Identity { rank, ranks, .. } = identity;
        require!(
            (1..=MAX_RANKS).contains(&ranks),
            "a communicator has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        require!(rank < ranks, "rank {rank} is not one of the {ranks} ranks");
        let stage = identity.introduce()?;
        Ok(Self { identity, stage, round: 0, retries: 0, started: now, own_error: None })
    }

    /// `number` counts the parent's splits, which all its ranks make in the same order.
    pub(super) fn split(
        parent: Identity,
        number: u64,
        choice: (Option<u32>, i64),
        now: Duration,
    ) -> Result<Self> {
        let round = FIRST_SPLIT_ROUND + number;
        let ticket = parent.rendezvous.post(
            (parent.id, round),
            (parent.rank, parent.ranks),
            choice,
            place,
        )?;
        Ok(Self {
            identity: parent,
            stage: Stage::Colours(ticket),
            round,
            retries: 0,
            started: now,
            own_error: None,
        })
    }

    /// The first rank that the current round waits for.
    pub fn absentee(&self) -> Option<Rank> {
        match &self.stage {
            Stage::Colours(ticket) => ticket.absentee(),
            Stage::Cards(ticket) => ticket.absentee(),
            Stage::Arenas(_, _, ticket) => ticket.absentee(),
            Stage::Verdicts(_, ticket) => ticket.absentee(),
        }
    }

    pub fn poll(&mut self, now: Duration) -> Result<Progress> {
        loop {
            match self.take_round()? {
                Some(Progress::Pending) => break,
                Some(end) => return Ok(end),
                None => {}
            }
        }
        let limit =
            self.identity.context.config.timeout.filter(|&limit| now - self.started >= limit);
        match limit.and_then(|after| Some((after, self.absentee()?))) {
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
        }
        self.stage = match &mut self.stage {
            Stage::Colours(ticket) => {
                let child = &mut self.identity;
                let Some((colour, rank, ranks)) = summary!(ticket)[child.rank as usize] else {
                    return Ok(Some(Progress::Excluded));
                };
                (child.id, child.rank, child.ranks) =
                    (child_id(child.id, self.round, colour), rank, ranks);
                self.round = 0;
                child.introduce()?
            }
            Stage::Cards(ticket) => {
                let members = (*summary!(ticket)).clone()?;
                let layout =
                    self.identity.context.policy.layout(&members, 0).expect("a first attempt");
                if self.identity.ranks == 1 {
                    let alone = self.identity.seated(members, layout, Arc::default())?;
                    return Ok(Some(Progress::Ready(alone)));
                }
                self.offer(members, layout)?
            }
            Stage::Arenas(members, layout, ticket) => {
                let (members, layout, outcome) =
                    (members.clone(), *layout, (*summary!(ticket)).clone());
                match outcome {
                    Ok(holdings) => {
                        let (communicator, result) =
                            match self.identity.seated(members, layout, holdings) {
                                Ok(communicator) => (Some(communicator), Ok(())),
                                Err(error) => (None, Err(error)),
                            };
                        Stage::Verdicts(communicator, self.post(result, |_| ())?)
                    }
                    Err(error) => {
                        self.retries += 1;
                        match self.identity.context.policy.layout(&members, self.retries) {
                            Some(leaner) if error.is_memory() => self.offer(members, leaner)?,
                            _ => return Err(self.own_error.take().unwrap_or(error)),
                        }
                    }
                }
            }
            Stage::Verdicts(communicator, ticket) => {
                (*summary!(ticket))
                    .clone()
                    .map_err(|error| self.own_error.take().unwrap_or(error))?;
                let finished = || Error::Invalid("the set-up has already finished".into());
                return Ok(Some(Progress::Ready(communicator.take().ok_or_else(finished)?)));
            }
        };
        Ok(None)
    }

    fn offer(&mut self, members: Arc<Membership>, layout: Layout) -> Result<Stage> {
        let holding = self.identity.allocate(&layout);
        Ok(Stage::Arenas(members, layout, self.post(holding, Holdings::new)?))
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

fn child_id(parent: u128, round: u64, colour: u32) -> u128 {
    let half = |salt: u8| {
        let mut hasher = DefaultHasher::new();
        (salt, parent, round, colour).hash(&mut hasher);
        u128::from(hasher.finish())
    };
    half(0) << 64 | half(1)
}
