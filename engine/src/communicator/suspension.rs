//! Giving the pools back while a communicator is idle, and taking them again.
//!
//! All ranks do each together, as a state machine that is polled with the time. The arena stays, so
//! graphs that were captured before a suspension can be replayed after it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::holdings::{PoolHandles, Tenure};
use super::parent::{Parent, ParentCall};
use super::setup::verdict;
use super::{Health, Meeting, Ticket};
use crate::{Error, Rank, Result};

/// Each change has two rounds from here on, beyond those of the communicator's splits.
const FIRST_ROUND: u64 = 1 << 48;

enum Stage {
    /// A pool may be freed only once no other process has it mapped.
    Unmapped(Ticket<Result<()>>),
    Exported(Ticket<Result<PoolHandles>>),
    Mapped(Ticket<Result<()>>),
    Over,
}

/// A suspension or a resumption in progress. If it fails or is dropped, the rank is aborted.
pub struct PoolChange {
    parent: Parent,
    /// `None` in a communicator of one rank, which has no memory.
    tenure: Option<Arc<Tenure>>,
    meeting: Meeting,
    stage: Stage,
    started: Duration,
}

impl PoolChange {
    fn new(health: &Arc<Health>, call: u64, started: Duration) -> Self {
        Self {
            parent: Parent::whole(health.clone(), ParentCall::PoolChange),
            tenure: health.tenure.clone(),
            meeting: (health.identity.id, FIRST_ROUND + 2 * call),
            stage: Stage::Over,
            started,
        }
    }

    /// `call` counts the communicator's changes. Its launches must have finished.
    pub(super) fn suspend(health: &Arc<Health>, call: u64, now: Duration) -> Result<Self> {
        let mut change = Self::new(health, call, now);
        if let Some(tenure) = &change.tenure {
            tenure.unmap_pools();
            change.stage = Stage::Unmapped(change.post(change.publish(tenure), drop)?);
        }
        Ok(change)
    }

    pub(super) fn resume(health: &Arc<Health>, call: u64, now: Duration) -> Result<Self> {
        let mut change = Self::new(health, call, now);
        if let Some(tenure) = &change.tenure {
            let seat = &health.seat;
            let handle = tenure.acquire_pool(&health.identity, &seat.members, &seat.layout);
            change.stage = Stage::Exported(change.post(handle, PoolHandles::new)?);
        }
        Ok(change)
    }

    /// Returns whether the change is complete.
    pub fn poll(&mut self, now: Duration) -> Result<bool> {
        let result = self.advance(now);
        if result.is_err() {
            self.give_up();
        }
        result
    }

    fn advance(&mut self, now: Duration) -> Result<bool> {
        let Some(tenure) = self.tenure.clone() else { return Ok(true) };
        let health = self.parent.health.clone();
        let seat = &health.seat;
        match &self.stage {
            Stage::Unmapped(ticket) | Stage::Mapped(ticket) => {
                let Some(result) = ticket.summary()? else {
                    return self.wait(ticket.absentee(), now);
                };
                (*result).clone()?;
                if matches!(self.stage, Stage::Unmapped(_)) {
                    tenure.release_pool();
                }
                self.stage = Stage::Over;
            }
            Stage::Exported(ticket) => {
                let Some(result) = ticket.summary()? else {
                    return self.wait(ticket.absentee(), now);
                };
                let handles = (*result).as_ref().map_err(Error::clone)?;
                let mapped = (tenure.map_pools(seat.rank, &seat.members, &seat.layout, handles))
                    .and_then(|()| self.publish(&tenure));
                self.meeting.1 += 1;
                self.parent.narrow((0..seat.layout.ranks).collect());
                self.stage = Stage::Mapped(self.post(mapped, drop)?);
                return Ok(false);
            }
            Stage::Over => {}
        }
        Ok(true)
    }

    fn wait(&mut self, absentee: Option<Rank>, now: Duration) -> Result<bool> {
        let identity = self.parent.health.identity.clone();
        self.parent.report_absent(&identity.rendezvous, self.meeting);
        if let Some(after) = identity.context.config.timeout
            && now.saturating_sub(self.started) >= after
            && let Some(rank) = absentee
        {
            return Err(Error::Timeout { rank, waiter: identity.rank, after });
        }
        Ok(false)
    }

    /// Has later launches, and remote peers, use the pools that are now mapped.
    fn publish(&self, tenure: &Tenure) -> Result<()> {
        let seat = &self.parent.health.seat;
        let table = tenure.publish_pools(seat.rank, &seat.layout)?;
        if let Some(network) = &seat.network {
            network.set_pool(if table.slabs > 0 { tenure.pool_range() } else { 0..0 });
        }
        *seat.pools.write() = table;
        Ok(())
    }

    fn post<T: Send + Serialize + DeserializeOwned + 'static, S: Send + Sync + 'static>(
        &self,
        result: Result<T>,
        summarise: fn(Vec<T>) -> S,
    ) -> Result<Ticket<Result<S>>> {
        let own = &self.parent.health.identity;
        let summarise = move |results| verdict(results).map(summarise);
        own.rendezvous.post(self.meeting, (own.rank, own.ranks), result, summarise)
    }

    fn give_up(&mut self) {
        if matches!(std::mem::replace(&mut self.stage, Stage::Over), Stage::Over) {
            return;
        }
        // Peers may still use pools that this rank no longer maps.
        self.parent.health.abort();
        if let Some(tenure) = &self.tenure {
            tenure.unmap_pools();
            // The pool is kept if a kernel could still find its address.
            if self.publish(tenure).is_ok() {
                tenure.release_pool();
            }
        }
    }
}

impl Drop for PoolChange {
    fn drop(&mut self) {
        self.give_up();
    }
}
