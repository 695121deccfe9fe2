//! Creating and splitting communicators, as a state machine that is polled with the time.
//!
//! Ranks exchange cards, allocate and exchange arenas, send each other probes, and confirm them.
//! Each round ends with the same verdict on every rank, so all go on, all retry with less, or all
//! fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fabric::{Names, Trial};
use super::holdings::{Holding, Holdings, Owned, Tenure};
use super::membership::{Card, Membership};
use super::parent::{Parent, ParentCall};
use super::rendezvous::Ticket;
use super::{Communicator, Health, Identity, Terminal};
use crate::arena::Layout;
use crate::config::Transport;
use crate::device::Residence;
use crate::lane::Failure;
use crate::launch::Seat;
use crate::policy::Moment;
use crate::{Error, Rank, Result, require};

/// The most ranks in a communicator.
pub const MAX_RANKS: u32 = 1 << 20;
const _: () = assert!(MAX_RANKS <= 1 << Failure::RANK_BITS);

/// The rounds of a communicator's splits follow this one. Creation never reaches it.
const SPLIT_ROUNDS: u64 = 1 << 32;

/// Where a rank of a parent goes.
#[derive(Clone, Copy)]
struct Placement {
    colour: u32,
    rank: Rank,
    ranks: u32,
}

type Placements = Vec<Option<Placement>>;

/// The transports, in the order in which they are tried.
#[derive(Clone, Copy, PartialEq)]
enum Rung {
    Device,
    Host,
    Network,
}

#[derive(Clone)]
struct Attempt {
    members: Arc<Membership>,
    rung: Rung,
    layout: Layout,
    /// How often this transport has been tried with more memory.
    retries: u32,
}

enum Stage {
    Colours(Ticket<Placements>),
    Cards(Ticket<Result<Arc<Membership>>>),
    Fabric(Box<Trial>),
    Arenas(Attempt, Option<Arc<Owned>>, Ticket<Result<Arc<Holdings>>>),
    Probes(Attempt, Option<Arc<Tenure>>, Ticket<Result<()>>),
    Verdicts(Attempt, Option<Box<Communicator>>, Ticket<Result<()>>),
    /// Nothing of the failed attempt is held. Once that is so on all ranks, the next has room.
    Cleared(Attempt, Ticket<Result<()>>),
    Over,
}

pub struct Setup {
    identity: Identity,
    /// Set for a split, a shrink or a grow.
    parent: Option<Parent>,
    stage: Stage,
    round: u64,
    started: Duration,
    /// This rank's own error in the current round, which says more than the common verdict.
    own_error: Option<Error>,
    /// Why the transport was changed, why the arena was made smaller, and why the fabric is unused.
    concessions: [Option<String>; 3],
    fabric: Option<Names>,
    has_common_error: bool,
}

pub enum Progress {
    Pending,
    Ready(Box<Communicator>),
    /// The rank took part in a split, but chose no colour.
    Excluded,
}

pub(super) fn verdict<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let blame = |(result, rank): (Result<T>, Rank)| {
        result.map_err(|cause| Error::PeerFailed { rank, cause: Box::new(cause) })
    };
    results.into_iter().zip(0..).map(blame).collect()
}

fn reason(error: &Error, members: &Membership) -> String {
    match error {
        error if matches!(error.root(), Error::OverBudget { .. }) => "the budget is tight".into(),
        Error::PeerFailed { rank, cause } => {
            format!("rank {}: {cause}", members.world_ranks[*rank as usize])
        }
        other => other.to_string(),
    }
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
            placements[parent_rank] = Some(Placement { colour, rank, ranks: members.len() as u32 });
        }
    }
    placements
}

pub fn check_rank(rank: Rank, ranks: u32) -> Result<()> {
    require!(
        (1..=MAX_RANKS).contains(&ranks),
        "a communicator has 1 to {MAX_RANKS} ranks, not {ranks}"
    );
    require!(rank < ranks, "rank {rank} is not one of the {ranks} ranks");
    Ok(())
}

fn introduce(identity: &Identity) -> Result<Stage> {
    let Identity { id, rank, ranks, .. } = *identity;
    let summarise = |cards: Vec<Card>| Membership::new(&cards).map(Arc::new);
    let card = Card::of(identity);
    identity.rendezvous.post((id, 0), (rank, ranks), card, summarise).map(Stage::Cards)
}

impl Setup {
    fn new(
        identity: Identity,
        parent: Option<Parent>,
        stage: Stage,
        round: u64,
        started: Duration,
    ) -> Self {
        Self {
            identity,
            parent,
            stage,
            round,
            started,
            own_error: None,
            concessions: Default::default(),
            fabric: None,
            has_common_error: false,
        }
    }

    pub fn create(identity: Identity, now: Duration) -> Result<Self> {
        Self::start(identity, None, now)
    }

    pub(super) fn start(identity: Identity, parent: Option<Parent>, now: Duration) -> Result<Self> {
        if let Err(error) = check_rank(identity.rank, identity.ranks) {
            identity.rendezvous.fail((identity.id, 0), error.clone());
            return Err(error);
        }
        introduce(&identity).map(|stage| Self::new(identity, parent, stage, 0, now))
    }

    /// `identity` is the rank's in the parent, and `call` counts the parent's splits.
    pub(super) fn split(
        identity: Identity,
        parent: Arc<Health>,
        call: u64,
        choice: (Option<u32>, i64),
        now: Duration,
    ) -> Result<Self> {
        let Identity { id, rank, ranks, .. } = identity;
        let round = SPLIT_ROUNDS + call;
        let ticket = identity.rendezvous.post((id, round), (rank, ranks), choice, place)?;
        let parent = Parent::whole(parent, ParentCall::Split(call));
        Ok(Self::new(identity, Some(parent), Stage::Colours(ticket), round, now))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The first rank that the current round waits for.
    pub fn absentee(&self) -> Option<Rank> {
        match &self.stage {
            Stage::Colours(ticket) => ticket.absentee(),
            Stage::Cards(ticket) => ticket.absentee(),
            Stage::Fabric(trial) => trial.absentee(),
            Stage::Arenas(.., ticket) => ticket.absentee(),
            Stage::Probes(.., ticket) | Stage::Verdicts(.., ticket) | Stage::Cleared(_, ticket) => {
                ticket.absentee()
            }
            Stage::Over => None,
        }
    }

    fn members(&self) -> Option<Arc<Membership>> {
        match &self.stage {
            Stage::Cards(ticket) => (*ticket.summary().ok()??).clone().ok(),
            Stage::Arenas(attempt, ..)
            | Stage::Probes(attempt, ..)
            | Stage::Verdicts(attempt, ..)
            | Stage::Cleared(attempt, _) => Some(attempt.members.clone()),
            Stage::Fabric(trial) => Some(trial.members.clone()),
            Stage::Colours(..) | Stage::Over => None,
        }
    }

    /// After an error the set-up holds nothing. The ranks in an error are numbered as in the parent.
    pub fn poll(&mut self, now: Duration) -> Result<Progress> {
        let progress = self.take_rounds(now);
        match progress {
            Ok(Progress::Pending) => return progress,
            Ok(_) => self.finish(),
            // The others have had the same verdict.
            Err(_) if self.has_common_error => self.finish(),
            Err(_) => self.desert(),
        }
        match self.parent.take() {
            Some(parent) => progress.map_err(|error| parent.renumber(error)),
            None => progress,
        }
    }

    fn finish(&mut self) {
        let Identity { id, rank, rendezvous, .. } = &self.identity;
        if let Some(courier) = &rendezvous.courier
            && *rank == 0
            && !matches!(self.stage, Stage::Colours(_))
        {
            courier.finish(*id);
        }
        self.stage = Stage::Over;
    }

    /// Gives up, and fails the other ranks too, even those that have yet to come. Returns the error.
    pub fn abort(&mut self) -> Error {
        let Identity { id, rank, ref rendezvous, .. } = self.identity;
        let error = Error::Aborted { rank };
        if matches!(self.stage, Stage::Cards(_)) {
            rendezvous.fail((id, 0), error.clone());
        }
        self.desert();
        match self.parent.take() {
            Some(parent) => parent.renumber(error),
            None => error,
        }
    }

    /// Peers that already count on this rank fail at once. In the first round of a new id the rank
    /// only withdraws, so that it can try again.
    fn desert(&mut self) {
        let Identity { id, rank, ref rendezvous, .. } = self.identity;
        match (&self.stage, &self.parent) {
            (Stage::Over, _) => return,
            (Stage::Colours(_), Some(parent)) => parent.skip_call(),
            (Stage::Cards(_), Some(_)) => rendezvous.fail((id, 0), Error::Aborted { rank }),
            _ => {}
        }
        if let Some(members) = self.members() {
            let _ = members.deserter.set(rank);
        }
        if let Some(courier) = &rendezvous.courier
            && !matches!(self.stage, Stage::Colours(_))
        {
            courier.desert(id, rank);
        }
        self.stage = Stage::Over;
    }

    fn take_rounds(&mut self, now: Duration) -> Result<Progress> {
        let deserter = self.members().and_then(|members| members.deserter.get().copied());
        loop {
            match self.take_round(now)? {
                Some(Progress::Pending) => break,
                Some(end) => return Ok(end),
                None => {}
            }
        }
        if let Some(rank) = deserter {
            return Err(Error::Aborted { rank });
        }
        if let Some(parent) = &mut self.parent
            && matches!(self.stage, Stage::Colours(_) | Stage::Cards(_))
        {
            parent.report_absent(&self.identity.rendezvous, (self.identity.id, self.round));
        }
        let timeout = self.identity.context.config.timeout;
        let passed = timeout.filter(|&limit| now.saturating_sub(self.started) >= limit);
        match passed.and_then(|after| Some((after, self.absentee()?))) {
            Some((after, rank)) => Err(Error::Timeout { rank, waiter: self.identity.rank, after }),
            None => Ok(Progress::Pending),
        }
    }

    /// Moves on to the next round, or says why not.
    fn take_round(&mut self, now: Duration) -> Result<Option<Progress>> {
        macro_rules! summary {
            ($ticket:expr) => {
                match $ticket.summary()? {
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
                let placements = summary!(ticket);
                let Some(own) = placements[self.identity.rank as usize] else {
                    return Ok(Some(Progress::Excluded));
                };
                self.enter_child(own, &placements)?
            }
            Stage::Cards(ticket) => {
                let members =
                    (*summary!(ticket)).clone().inspect_err(|_| self.has_common_error = true)?;
                let wants_network =
                    matches!(members.settings.transport, Transport::Tcp | Transport::Fabric);
                if wants_network && members.addresses.is_empty() && self.identity.ranks > 1 {
                    self.concessions[2] =
                        Some("uses host memory, since its ranks have met without a network".into());
                }
                match Trial::begin(&self.identity, &members, &mut self.round)? {
                    Some(trial) => Stage::Fabric(Box::new(trial)),
                    None if self.identity.ranks == 1 => {
                        return Ok(Some(Progress::Ready(
                            self.seat(&self.first_attempt(members), None)?,
                        )));
                    }
                    None => self.offer(self.first_attempt(members))?,
                }
            }
            Stage::Fabric(trial) => {
                let members = trial.members.clone();
                match trial.poll(&self.identity, &mut self.round, now)? {
                    None => return Ok(Some(Progress::Pending)),
                    Some(Ok(names)) => self.fabric = names,
                    Some(Err(error)) => {
                        self.concessions[2] =
                            Some(format!("falls back to TCP ({})", reason(&error, &members)))
                    }
                }
                self.offer(self.first_attempt(members))?
            }
            Stage::Cleared(attempt, ticket) => {
                let (attempt, ()) = summary!(ticket, attempt);
                self.offer(attempt)?
            }
            Stage::Arenas(attempt, own, ticket) => {
                let (attempt, all) = summary!(ticket, attempt);
                let own = own.take().expect("the verdict includes this rank's");
                let tenure =
                    Tenure::reach(&self.identity, (&attempt.members, &attempt.layout), own, all);
                let ticket = self.post(tenure.clone().map(drop), drop)?;
                Stage::Probes(attempt, tenure.ok(), ticket)
            }
            Stage::Probes(attempt, tenure, ticket) => {
                let (attempt, ()) = summary!(ticket, attempt);
                let tenure = tenure.take().expect("the verdict includes this rank's");
                let seated = (tenure.confirm(&self.identity, &attempt.members, &attempt.layout))
                    .and_then(|()| self.seat(&attempt, Some(tenure)));
                let ticket = self.post(seated.as_ref().map(drop).map_err(Error::clone), drop)?;
                Stage::Verdicts(attempt, seated.ok(), ticket)
            }
            Stage::Verdicts(attempt, communicator, ticket) => {
                summary!(ticket, attempt);
                let seated = communicator.take().expect("the verdict includes this rank's");
                seated.seat.network.iter().for_each(|network| network.establish());
                return Ok(Some(Progress::Ready(seated)));
            }
            Stage::Over => return Err(Error::Invalid("the set-up has already ended".into())),
        };
        Ok(None)
    }

    /// Turns from the parent's round of a split to the first round of this rank's part.
    fn enter_child(&mut self, own: Placement, all: &Placements) -> Result<Stage> {
        let mut parent_ranks = vec![0; own.ranks as usize];
        for (parent_rank, placement) in (0..).zip(all) {
            if let Some(placement) = placement.filter(|other| other.colour == own.colour) {
                parent_ranks[placement.rank as usize] = parent_rank;
            }
        }
        let parent = self.parent.as_mut().expect("a split has a parent");
        let leader = parent.health.seat.members.address_of(parent_ranks[0]);
        let child = &mut self.identity;
        child.rendezvous = child.rendezvous.towards(leader)?;
        child.id = child.child_id((self.round, own.colour));
        child.rank = own.rank;
        child.ranks = own.ranks;
        parent.narrow(parent_ranks);
        self.round = 0;
        introduce(child)
    }

    fn first_attempt(&self, members: Arc<Membership>) -> Attempt {
        let may_try = members.peer_access || self.identity.context.policy.probes();
        let rung = match members.settings.transport {
            Transport::Tcp | Transport::Fabric if !members.addresses.is_empty() => Rung::Network,
            _ if may_try && members.allows_device_pools() => Rung::Device,
            _ => Rung::Host,
        };
        self.attempt(members, rung, 0).expect("a first attempt")
    }

    fn attempt(&self, members: Arc<Membership>, rung: Rung, retries: u32) -> Option<Attempt> {
        let residence = if rung == Rung::Device { Residence::Device } else { Residence::Host };
        let usual = self.identity.context.policy.layout(&members, retries)?;
        let over_network = rung == Rung::Network;
        let layout = Layout { residence, over_network, desk: members.desk(over_network), ..usual };
        Some(Attempt { members, rung, layout, retries })
    }

    /// After a common verdict against an attempt, picks the next: less memory, or the next transport.
    fn retreat(
        &mut self,
        Attempt { members, rung, retries, .. }: Attempt,
        error: Error,
    ) -> Result<()> {
        let reason = reason(&error, &members);
        let lower = match rung {
            _ if !self.identity.context.policy.probes() || error.root().requested().is_some() => {
                None
            }
            Rung::Device => Some((Rung::Host, "shared host memory")),
            Rung::Host if !members.addresses.is_empty() => Some((Rung::Network, "TCP")),
            _ => None,
        };
        let next = if let Some(leaner) =
            self.attempt(members.clone(), rung, retries + 1).filter(|_| error.is_memory())
        {
            self.concessions[1] = Some(format!("has fewer channels and smaller chunks ({reason})"));
            leaner
        } else if let Some((rung, name)) = lower {
            self.concessions[..2]
                .clone_from_slice(&[Some(format!("falls back to {name} ({reason})")), None]);
            self.attempt(members, rung, 0).expect("a first attempt")
        } else {
            self.has_common_error = true;
            return Err(self.own_error.take().unwrap_or(error));
        };
        self.stage = Stage::Over;
        self.stage = Stage::Cleared(next, self.post(Ok(()), drop)?);
        Ok(())
    }

    fn offer(&mut self, attempt: Attempt) -> Result<Stage> {
        let holding =
            Holding::new(&self.identity, &attempt.members, &attempt.layout, attempt.retries);
        let own = holding.as_ref().ok().and_then(|holding| holding.owned.clone());
        Ok(Stage::Arenas(attempt, own, self.post(holding, Holdings::new)?))
    }

    /// A communicator of one rank has no tenure.
    fn seat(
        &self,
        Attempt { members, layout, .. }: &Attempt,
        tenure: Option<Arc<Tenure>>,
    ) -> Result<Box<Communicator>> {
        let Identity { id, rank, ranks, ref context, ref rendezvous, .. } = self.identity;
        let mut pools = Arc::default();
        let mut network = None;
        if let Some(tenure) = &tenure {
            pools = tenure.publish_pools(rank, layout)?;
            if let Some(courier) = &rendezvous.courier {
                let connected = courier.connect(Terminal {
                    id,
                    attempt: self.round,
                    rank,
                    members: members.clone(),
                    layout: *layout,
                    fabric: self.fabric.clone(),
                    device: context.device.clone(),
                    peers: tenure.peers.clone(),
                    arena: tenure.arena_range(),
                    memory: tenure.clone(),
                })?;
                connected.set_pool(tenure.pool_range());
                network = Some(connected);
            }
        }
        let seat = Seat {
            rank,
            layout: *layout,
            peers: tenure.as_ref().map(|tenure| tenure.peers.clone()).unwrap_or_default(),
            members: members.clone(),
            // Processes that are not time-sliced get the kernels and fences of separate GPUs.
            one_device: members.topology.ranks_per_device == ranks
                && layout.residence == Residence::Device
                && (members.topology.one_process || members.options.is_time_sliced),
            pools: RwLock::new(pools),
            desk: tenure.as_ref().map_or(0, |tenure| tenure.desk()),
            timeout: context.config.timeout,
            network,
        };
        // Whoever made the id may go; from here on the first rank's process is the hub.
        let identity = Identity {
            rendezvous: rendezvous.towards(members.address_of(0))?,
            ..self.identity.clone()
        };
        let concessions = self.concessions.iter().flatten().cloned().collect();
        let mut communicator =
            Box::new(Communicator::new(Health::new(identity, seat, tenure, concessions)));
        communicator.reserve(Moment::Joined).map(|()| communicator)
    }

    fn post<T: Send + Serialize + DeserializeOwned + 'static, S: Send + Sync + 'static>(
        &mut self,
        result: Result<T>,
        summarise: fn(Vec<T>) -> S,
    ) -> Result<Ticket<Result<S>>> {
        let Identity { id, rank, ranks, .. } = self.identity;
        self.round += 1;
        self.own_error = result.as_ref().err().cloned();
        let summarise = move |results| verdict(results).map(summarise);
        self.identity.rendezvous.post((id, self.round), (rank, ranks), result, summarise)
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        self.desert();
    }
}
