//! How a player stops early, and what it can say of where it is.

use std::time::Duration;

use ringwright_engine::hal::StreamId;
use ringwright_telemetry::snapshot::HostState;
use ringwright_types::{Error, Rank};

use super::{Awaiting, Fault, Pause, Player};
use crate::scenario::Position;

impl Player<'_> {
    pub fn state(&self) -> HostState {
        match (&self.last_state, &self.awaiting) {
            (Some(state), _) => state.clone(),
            (None, Some(Awaiting::Setup(setup, group, place))) => {
                setup.missing_rank().map_or(HostState::Running, |absentee| {
                    HostState::Initializing {
                        group: group.name.clone(),
                        missing_rank: group.world_rank(place.set, absentee),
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
        waiting.min().map_or(host, |tag| self.stage.workload.position_of(tag))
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
                self.stage.workload.position_of(member.communicator.status().failed_tag());
            fault.within = Some((member.group.clone(), member.place.set));
        } else if let Some(Awaiting::Setup(_, group, place)) = &self.awaiting {
            fault.within = Some((group.clone(), place.set));
            if let Error::Timeout { rank, .. } = fault.error {
                let absentee = group.world_rank(place.set, rank);
                self.last_state = Some(HostState::Initializing {
                    group: group.name.clone(),
                    missing_rank: absentee,
                });
            }
        }
        self.last_state.get_or_insert(HostState::Running);
        (self.record.fault, self.awaiting) = (Some(fault), None);
    }

    pub(super) fn fail(&mut self, error: Error, now: Duration) -> Pause {
        if let Some(earlier) = &self.record.fault {
            // A stream tells its error once it has drained, and the abort that it caused is quicker.
            if matches!(earlier.error, Error::Aborted { .. }) {
                self.note_fault(error, now);
            }
            return Pause::Finished;
        }
        self.note_fault(error, now);
        if let Some((stream, _)) = self.capturing.take() {
            let device = &self.context.device;
            device
                .graphs()
                .end_capture(stream)
                .into_iter()
                .for_each(|graph| device.graphs().destroy_graph(graph));
        }
        Pause::Stepped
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
        let all = self.groups.iter().map(|member| member.communicator.status());
        let noticed =
            all.filter(|health| is_watched || health.dev_comm.comm_topology.topology.nodes > 1);
        noticed.for_each(|health| health.declare_dead());
        &self.streams
    }
}
