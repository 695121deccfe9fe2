//! What happens to a simulated rank from outside the engine: death, outages and limits.

use ringwright_types::units::Span;
use ringwright_types::{Error, Limit, Result};

use super::{Event, WATCH_INTERVAL, World};
use crate::Time;
use crate::network::LinkId;
use crate::quirks::Symptom;

/// A launch that a fault has stopped.
#[derive(Clone, Debug)]
pub struct FaultEvent {
    pub stream: usize,
    pub tag: u64,
    pub symptom: Symptom,
    /// Whether the library reports it, or else just hangs.
    pub is_error: bool,
}

impl World {
    /// The stream and its executors stop where they are.
    pub fn kill(&mut self, stream: usize) {
        self.streams[stream].is_dead = true;
        let owned = |executor: &mut super::Running| executor.stream == stream;
        self.dead_executors +=
            self.executors.iter_mut().filter_map(|executor| executor.take_if(owned)).count();
        self.withdraw(stream);
        self.next_deadline = self.next_deadline.min(self.now + WATCH_INTERVAL);
    }

    pub(super) fn take_down(&mut self, outage: usize) {
        let outage = self.noise.outages[outage].clone();
        for link in outage.links {
            self.links_free_at[link as usize] = self.links_free_at[link as usize].max(outage.end);
            self.hold_flows(link);
        }
    }

    /// When the links that a launch `uses` are all up. If its NIC gives up first, that is its end.
    pub(super) fn meet_outages(&mut self, tag: u64, uses: impl Fn(LinkId) -> bool) -> Time {
        let mut up = self.now;
        let retry_budget = self.retry_budget;
        for outage in &self.noise.outages {
            if !(outage.start..outage.end).contains(&self.now)
                || !outage.links.iter().any(|&link| uses(link))
            {
                continue;
            }
            up = up.max(outage.end);
            if outage.end - self.now > retry_budget && self.doomed.is_none() {
                let [lasts, retry_budget_text] = [outage.end - outage.start, retry_budget]
                    .map(|time| Span(std::time::Duration::from_secs_f64(time)));
                let symptom = Symptom {
                    cause: format!(
                        "{} is down for {lasts}, and its retries last only {retry_budget_text}",
                        outage.name
                    ),
                    remedies: &[
                        "Repair the link.",
                        "With NCCL, a higher NCCL_IB_TIMEOUT rides out short outages.",
                    ],
                };
                let stream =
                    self.streams.iter().position(|each| each.gpu == outage.gpu).unwrap_or(0);
                self.doomed = Some(FaultEvent { stream, tag, symptom, is_error: true });
                self.events.schedule(self.now + retry_budget, Event::GiveUp);
            }
        }
        up
    }

    /// Changes what a GPU's process or node has taken of a limited resource.
    pub fn claim(&mut self, gpu: u32, limit: Limit, change: i64) -> Result<()> {
        let cluster = &self.network.cluster;
        let kind = &self.network.cluster.network.kind;
        let (applies, scope) = match limit {
            Limit::SharedMemory | Limit::MulticastSlots => (true, self.network.position(gpu).node),
            Limit::Bar1 => (kind.rdma && self.network.has_gpudirect(gpu), gpu),
            Limit::LockedMemory => (kind.rdma, gpu),
            _ => (true, gpu),
        };
        let Some(&(_, most)) = cluster.limits.iter().find(|each| applies && each.0 == limit) else {
            return Ok(());
        };
        let taken = self.claimed.entry((limit, scope)).or_default();
        match taken.saturating_add_signed(change) {
            total if total <= most => *taken = total,
            _ => {
                return Err(Error::Exhausted {
                    limit,
                    requested: change as u64,
                    available: most - *taken,
                });
            }
        }
        Ok(())
    }
}
