//! Finding out whether all ranks can use the fabric: each opens it, and then sends to some others.

use std::sync::Arc;
use std::time::Duration;

use super::courier::{Courier, Delivery};
use super::setup::verdict;
use super::{Identity, Membership, Ticket};
use crate::config::Transport;
use crate::{Error, Rank, Result};

/// How long a test message may take.
pub const FABRIC_TRIAL: Duration = Duration::from_secs(10);

/// Where the fabric reaches each rank.
pub type Names = Arc<Vec<Vec<u8>>>;

enum Stage {
    Opening(Ticket<Result<Names>>),
    Sending(Names, Delivery, Duration),
    Judging(Names, Ticket<Result<()>>),
}

pub(super) struct Trial {
    pub members: Arc<Membership>,
    courier: Arc<dyn Courier>,
    stage: Stage,
}

impl Trial {
    /// `None` if the ranks have no use for a fabric. `round` counts the set-up's meetings.
    pub fn begin(
        own: &Identity,
        members: &Arc<Membership>,
        round: &mut u64,
    ) -> Result<Option<Self>> {
        let is_asked_for = members.settings.transport == Transport::Fabric;
        let is_of_use = members.spans_machines() && members.settings.transport != Transport::Tcp;
        let Some(courier) =
            own.rendezvous.courier.clone().filter(|_| own.ranks > 1 && (is_asked_for || is_of_use))
        else {
            return Ok(None);
        };
        let position = members.node_of(own.rank).partition_point(|&mate| mate < own.rank);
        let name = courier.open_fabric(position, is_asked_for);
        *round += 1;
        let ticket =
            own.rendezvous.post((own.id, *round), (own.rank, own.ranks), name, |names| {
                verdict(names).map(Arc::new)
            })?;
        Ok(Some(Self { members: members.clone(), courier, stage: Stage::Opening(ticket) }))
    }

    pub fn absentee(&self) -> Option<Rank> {
        match &self.stage {
            Stage::Opening(ticket) => ticket.absentee(),
            Stage::Sending(..) => None,
            Stage::Judging(_, ticket) => ticket.absentee(),
        }
    }

    /// The verdict, which is the same on all ranks: `Ok(None)` if none of them has a fabric.
    pub fn poll(
        &mut self,
        own: &Identity,
        round: &mut u64,
        now: Duration,
    ) -> Result<Option<Result<Option<Names>>>> {
        self.stage = match &self.stage {
            Stage::Opening(ticket) => match ticket.summary()?.as_deref().cloned() {
                Some(Ok(names)) if names.iter().all(Vec::is_empty) => return Ok(Some(Ok(None))),
                Some(Ok(names)) => {
                    let peers = [1, self.members.topology.team]
                        .map(|distance| (own.rank + distance) % own.ranks);
                    let peers = peers
                        .map(|peer| (self.members.address_of(peer), &names[peer as usize][..]));
                    Stage::Sending(
                        names.clone(),
                        self.courier.try_fabric(&peers),
                        now + FABRIC_TRIAL,
                    )
                }
                other => return Ok(other.map(|failed| failed.map(Some))),
            },
            Stage::Sending(names, has_arrived, deadline) => {
                let result = match has_arrived() {
                    Ok(false) if now < *deadline => return Ok(None),
                    Ok(false) => Err(Error::Unavailable(
                        "a test message over libfabric never arrived".into(),
                    )),
                    result => result.map(drop),
                };
                *round += 1;
                let judge = |results| verdict(results).map(drop);
                Stage::Judging(
                    names.clone(),
                    own.rendezvous.post((own.id, *round), (own.rank, own.ranks), result, judge)?,
                )
            }
            Stage::Judging(names, ticket) => {
                return Ok(ticket
                    .summary()?
                    .map(|result| (*result).clone().map(|()| Some(names.clone()))));
            }
        };
        self.poll(own, round, now)
    }
}
