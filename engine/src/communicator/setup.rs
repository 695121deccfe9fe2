//! Creating and splitting communicators, as a state machine that is polled with the time.
//!
//! Ranks exchange cards, allocate and exchange arenas, send each other probes, and confirm them.
//! Each round ends with the same verdict on every rank, so all go on, all retry with less, or all
//! fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fabric::{Names, Trial};
use super::holdings::{Holding, Holdings, Owned, Tenure};
use super::membership::{Card, Membership};
use super::rendezvous::Ticket;
use super::{Communicator, Courier, Health, Identity, Terminal};
use crate::arena::Layout;
use crate::config::Transport;
use crate::device::Residence;
use crate::lane::Failure;
use crate::launch::Seat;
use crate::policy::Moment;
use crate::pool::Pool;
use crate::{Error, Rank, Result, require};

/// The most ranks in a communicator.
pub const MAX_RANKS: u32 = 1 << 20;
const _: () = assert!(MAX_RANKS <= 1 << Failure::RANK_BITS);

/// Splits meet under round numbers that creation never reaches.
const FIRST_SPLIT_ROUND: u64 = 1 << 32;

/// Where a rank of a parent goes.
#[derive(Clone, Copy)]
struct Placement {
    colour: u32,
    rank: Rank,
    ranks: u32,
    /// The parent's number for the new group's first rank.
    leader: Rank,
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
    Colours(Arc<Membership>, Ticket<Placements>),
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
            placements[parent_rank] = Some(Placement {
                colour,
                rank,
                ranks: members.len() as u32,
                leader: members[0].1 as Rank,
            });
        }
    }
    placements
}

fn introduce(identity: &Identity) -> Result<Stage> {
    let Identity { id, rank, ranks, .. } = *identity;
    let summarise = |cards: Vec<Card>| Membership::new(&cards).map(Arc::new);
    let card = Card::of(identity);
    identity.rendezvous.post((id, 0), (rank, ranks), card, summarise).map(Stage::Cards)
}

impl Setup {
    fn new(identity: Identity, stage: Stage, round: u64, started: Duration) -> Self {
        Self {
            identity,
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
        members: Arc<Membership>,
        number: u64,
        choice: (Option<u32>, i64),
        now: Duration,
    ) -> Result<Self> {
        let (round, seat) = (FIRST_SPLIT_ROUND + number, (parent.rank, parent.ranks));
        let ticket = parent.rendezvous.post((parent.id, round), seat, choice, place)?;
        Ok(Self::new(parent, Stage::Colours(members, ticket), round, now))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The first rank that the current round waits for.
    pub fn absentee(&self) -> Option<Rank> {
        match &self.stage {
            Stage::Colours(_, ticket) => ticket.absentee(),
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

    /// After an error the set-up holds nothing.
    pub fn poll(&mut self, now: Duration) -> Result<Progress> {
        let progress = self.take_rounds(now);
        match progress {
            Ok(Progress::Pending) => {}
            Ok(_) => self.stage = Stage::Over,
            // The others have had the same verdict.
            Err(_) if self.has_common_error => self.stage = Stage::Over,
            Err(_) => self.desert(),
        }
        progress
    }

    /// Peers that already count on this rank fail at once.
    fn desert(&mut self) {
        if let Some(members) = self.members() {
            let Identity { id, rank, rendezvous, .. } = &self.identity;
            let _ = members.deserter.set(*rank);
            rendezvous.courier.iter().for_each(|courier| courier.desert(*id, *rank));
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
            Stage::Colours(parent, ticket) => {
                let child = &mut self.identity;
                let Some(Placement { colour, rank, ranks, leader }) =
                    summary!(ticket)[child.rank as usize]
                else {
                    return Ok(Some(Progress::Excluded));
                };
                (child.id, child.rank, child.ranks) =
                    (child.child_id((self.round, colour)), rank, ranks);
                (child.rendezvous, self.round) =
                    (child.rendezvous.towards(parent.address_of(leader))?, 0);
                introduce(child)?
            }
            Stage::Cards(ticket) => {
                let members =
                    (*summary!(ticket)).clone().inspect_err(|_| self.has_common_error = true)?;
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

    fn first_attempt(&self, members: Arc<Membership>) -> Attempt {
        let may_try = members.peer_access || self.identity.context.policy.probes();
        let rung = match members.settings.transport {
            Transport::Tcp | Transport::Fabric if !members.addresses.is_empty() => Rung::Network,
            Transport::Auto | Transport::Staged if may_try && !members.needs_host_pools() => {
                Rung::Device
            }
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
        let connect = |(courier, tenure): (&Arc<dyn Courier>, &Arc<Tenure>)| {
            courier.connect(Terminal {
                id,
                attempt: self.round,
                rank,
                members: members.clone(),
                fabric: self.fabric.clone(),
                device: context.device.clone(),
                peers: tenure.peers.clone(),
                writable: tenure.writable(),
                memory: tenure.clone(),
            })
        };
        let pool = tenure.as_ref().and_then(|tenure| tenure.pool());
        let seat = Seat {
            rank,
            layout: *layout,
            peers: tenure.as_ref().map(|tenure| tenure.peers.clone()).unwrap_or_default(),
            members: members.clone(),
            one_device: members.topology.ranks_per_device == ranks
                && layout.residence == Residence::Device,
            pool_slabs: pool.map_or(0, Pool::units) / layout.slab_units(),
            claims: pool.map_or(0, Pool::claims),
            desk: tenure.as_ref().map_or(0, |tenure| tenure.desk()),
            timeout: context.config.timeout,
            network: rendezvous.courier.as_ref().zip(tenure.as_ref()).map(connect).transpose()?,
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
