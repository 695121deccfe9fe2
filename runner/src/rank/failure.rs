//! How a runner stops early, and what it can say of where it is.

use std::time::Duration;

use ringwright_engine::hal::StreamId;
use ringwright_telemetry::snapshot::HostState;
use ringwright_types::{Error, Rank};
use ringwright_workloads::Position;

use super::{Awaiting, Fault, RankRunner, Yield};

impl RankRunner<'_> {
    pub fn state(&self) -> HostState {
        match (&self.last_state, &self.awaiting) {
            (Some(state), _) => state.clone(),
            (None, Some(Awaiting::Setup(setup, group, place))) => {
                setup.missing_rank().map_or(HostState::Running, |missing_rank| {
                    HostState::Initializing {
                        group: group.name.clone(),
                        missing_rank: group.world_rank(place.set, missing_rank),
                    }
                })
            }
            _ => HostState::Running,
        }
    }

    /// The call in which the rank's device waits, or else the host's step. The host runs ahead.
    pub fn position(&self) -> Position {
        let records = self.groups.iter().flat_map(|each| each.communicator.status().progress());
        let waiting =
            records.flatten().filter(|record| record.wait.is_some()).map(|record| record.tag);
        let host = Position { iteration: self.iteration(), line: self.line };
        waiting.min().map_or(host, |tag| self.run.workload.position_of(tag))
    }

    fn note_fault(&mut self, error: Error, now: Duration) {
        let mut fault = Fault {
            request_number: error.requested().map(|bytes| self.context.memory.requests_of(bytes)),
            error,
            within: None,
            rank: self.rank,
            at: now,
            position: Position { iteration: self.iteration(), line: self.line },
        };
        let mut members = self.groups.iter();
        let failed =
            members.find(|each| each.communicator.status().check().as_ref() == Err(&fault.error));
        if let Some(member) = failed {
            fault.position =
                self.run.workload.position_of(member.communicator.status().failed_tag());
            fault.within = Some((member.group.clone(), member.place.set));
        } else if let Some(Awaiting::Setup(_, group, place)) = &self.awaiting {
            fault.within = Some((group.clone(), place.set));
            if let Error::Timeout { rank, .. } = fault.error {
                let missing_rank = group.world_rank(place.set, rank);
                self.last_state =
                    Some(HostState::Initializing { group: group.name.clone(), missing_rank });
            }
        }
        self.last_state.get_or_insert(HostState::Running);
        self.record.fault = Some(Box::new(fault));
        self.awaiting = None;
    }

    pub(super) fn fail(&mut self, error: Error, now: Duration) -> Yield {
        if let Some(earlier) = &self.record.fault {
            // A stream reports its error only once it has drained, so the abort that the error
            // caused can arrive first. Replace the abort by its cause.
            if matches!(earlier.error, Error::Aborted { .. }) {
                self.note_fault(error, now);
            }
            return Yield::Finished;
        }
        self.note_fault(error, now);
        if let Some((stream, _)) = self.capturing.take() {
            let device = &self.context.device;
            if let Ok(graph) = device.graphs().end_capture(stream) {
                device.graphs().destroy_graph(graph);
            }
        }
        Yield::Continue
    }

    /// Gives up because another rank has failed.
    pub fn stop(&mut self, culprit: Rank, now: Duration) {
        if !self.has_failed() {
            self.fail(Error::Aborted { rank: culprit }, now);
        }
    }

    /// Ends the rank's process, and returns the streams that end with it. A library that does not
    /// watch its peers learns of that only through the network.
    pub fn die(&mut self, is_watched: bool, now: Duration) -> &[StreamId] {
        self.note_fault(Error::Died { rank: self.rank }, now);
        self.last_state = Some(HostState::Dead);
        for member in self.groups.iter() {
            let status = member.communicator.status();
            if is_watched || status.dev_comm.comm_topology.topology.nodes > 1 {
                status.declare_dead();
            }
        }
        &self.streams
    }
}
