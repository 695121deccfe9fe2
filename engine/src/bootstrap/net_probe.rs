//! Finding out whether all ranks can use libfabric: each opens it, and then sends to two others.

use std::sync::Arc;
use std::time::Duration;

use ringwright_types::{Error, Rank, Result};

use super::network::{Bootstrap, Completion, OfiAddresses};
use super::rendezvous::{AllGatherRequest, Rendezvous};
use super::round::{RankAndSize, RoundId};
use crate::config::Transport;
use crate::protocol::CommTopology;

/// How long a test message may take.
pub const NET_PROBE_DEADLINE: Duration = Duration::from_secs(10);

/// The probe's result, which is the same on all ranks.
pub(crate) enum NetChoice {
    Ofi(OfiAddresses),
    /// No rank has libfabric.
    Tcp,
    /// Some rank has libfabric, but it has failed with this error.
    TcpAfter(Error),
}

enum ProbeState {
    Opening(AllGatherRequest<Result<OfiAddresses>>),
    Sending { addresses: OfiAddresses, has_arrived: Completion, deadline: Duration },
    Agreeing { addresses: OfiAddresses, request: AllGatherRequest<Result<()>> },
}

pub(crate) struct NetProbe {
    pub comm_topology: Arc<CommTopology>,
    rendezvous: Arc<Rendezvous>,
    bootstrap: Arc<dyn Bootstrap>,
    member: RankAndSize,
    state: ProbeState,
}

impl NetProbe {
    /// Returns `None` if the ranks have no use for libfabric. It advances `round` as it takes rounds.
    pub fn begin(
        rendezvous: &Arc<Rendezvous>,
        member: RankAndSize,
        comm_topology: &Arc<CommTopology>,
        round: &mut RoundId,
    ) -> Result<Option<Self>> {
        let Some(bootstrap) = rendezvous.bootstrap.clone() else { return Ok(None) };
        let transport = comm_topology.settings.transport;
        let is_asked_for = transport == Transport::Fabric;
        let is_of_use = comm_topology.spans_machines() && transport != Transport::Tcp;
        if member.ranks == 1 || !(is_asked_for || is_of_use) {
            return Ok(None);
        }
        let local_ranks = comm_topology.local_ranks(member.rank);
        let local_rank = local_ranks.partition_point(|&peer| peer < member.rank);
        let address = bootstrap.open_ofi(local_rank, is_asked_for);
        *round = round.next();
        let request = rendezvous.all_gather_results(*round, member, address, Arc::new)?;
        Ok(Some(Self {
            comm_topology: comm_topology.clone(),
            rendezvous: rendezvous.clone(),
            bootstrap,
            member,
            state: ProbeState::Opening(request),
        }))
    }

    pub fn missing_rank(&self) -> Option<Rank> {
        match &self.state {
            ProbeState::Opening(request) => request.missing_rank(),
            ProbeState::Sending { .. } => None,
            ProbeState::Agreeing { request, .. } => request.missing_rank(),
        }
    }

    /// Returns `None` until the ranks have agreed. An error is the bootstrap's, and not libfabric's.
    pub fn poll(&mut self, round: &mut RoundId, now: Duration) -> Result<Option<NetChoice>> {
        if let ProbeState::Opening(request) = &self.state {
            let Some(result) = request.poll()? else { return Ok(None) };
            match &*result {
                Err(error) => return Ok(Some(NetChoice::TcpAfter(error.clone()))),
                Ok(addresses) if addresses.iter().all(Vec::is_empty) => {
                    return Ok(Some(NetChoice::Tcp));
                }
                Ok(addresses) => self.state = self.send(addresses.clone(), now),
            }
        }
        if let ProbeState::Sending { addresses, has_arrived, deadline } = &self.state {
            let result = match has_arrived() {
                Ok(true) => Ok(()),
                Ok(false) if now < *deadline => return Ok(None),
                Ok(false) => {
                    Err(Error::Unavailable("a test message over libfabric never arrived".into()))
                }
                Err(error) => Err(error),
            };
            *round = round.next();
            let request = self.rendezvous.all_gather_results(*round, self.member, result, drop)?;
            self.state = ProbeState::Agreeing { addresses: addresses.clone(), request };
        }
        let ProbeState::Agreeing { addresses, request } = &self.state else { return Ok(None) };
        Ok(request.poll()?.map(|result| match &*result {
            Ok(()) => NetChoice::Ofi(addresses.clone()),
            Err(error) => NetChoice::TcpAfter(error.clone()),
        }))
    }

    /// Sends to the next rank, and to the same local rank of the next node.
    fn send(&self, addresses: OfiAddresses, now: Duration) -> ProbeState {
        let peers = [1, self.comm_topology.topology.ranks_per_node].map(|distance| {
            let peer = (self.member.rank + distance) % self.member.ranks;
            (self.comm_topology.address_of(peer), &addresses[peer as usize][..])
        });
        let has_arrived = self.bootstrap.probe_ofi(&peers);
        ProbeState::Sending { addresses, has_arrived, deadline: now + NET_PROBE_DEADLINE }
    }
}
