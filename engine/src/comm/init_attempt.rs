//! One attempt to give a communicator its memory and its transport, and what to try after it fails.

use std::sync::Arc;

use parking_lot::RwLock;
use ringwright_types::{Error, Result};

use super::communicator::Communicator;
use super::context::Context;
use super::init_args::InitArgs;
use super::status::CommStatus;
use crate::bootstrap::{EndpointConfig, OfiAddresses};
use crate::config::Transport;
use crate::memory::{BufferHandles, LocalBuffers, MappedPeers, PeerHandles, RankMemory};
use crate::protocol::{CommLayout, CommTopology, DevComm, MemoryKind, NetTransport};

/// How the ranks of a node reach each other, in the order in which that is tried.
#[derive(Clone, Copy, PartialEq)]
enum TransportTier {
    Device,
    Host,
    Network,
}

/// Why an initialisation has settled for less than it first tried, as ends of sentences.
#[derive(Default)]
pub(super) struct Fallbacks {
    transport: Option<String>,
    memory: Option<String>,
    network: Option<String>,
}

impl Fallbacks {
    pub fn note_no_network(&mut self) {
        self.network = Some("uses host memory, since its ranks have met without a network".into());
    }

    pub fn note_tcp(&mut self, error: &Error, comm_topology: &CommTopology) {
        self.network = Some(format!("falls back to TCP ({})", reason(error, comm_topology)));
    }

    fn list(&self) -> Vec<String> {
        [&self.transport, &self.memory, &self.network].into_iter().flatten().cloned().collect()
    }
}

fn reason(error: &Error, comm_topology: &CommTopology) -> String {
    match error {
        error if matches!(error.root(), Error::OverBudget { .. }) => "the budget is tight".into(),
        Error::PeerFailed { rank, cause } => {
            format!("rank {}: {cause}", comm_topology.world_ranks[*rank as usize])
        }
        other => other.to_string(),
    }
}

/// All ranks make the same attempts, since they choose from what they share.
#[derive(Clone)]
pub(super) struct Attempt {
    pub comm_topology: Arc<CommTopology>,
    tier: TransportTier,
    layout: CommLayout,
    /// How often this tier has been tried with more memory.
    retries: u32,
}

impl Attempt {
    pub fn first(context: &Context, comm_topology: Arc<CommTopology>) -> Self {
        // A driver's denial of peer access can be wrong, and a probe finds that out.
        let may_try_devices = comm_topology.peer_access || context.probes_links;
        let tier = match comm_topology.settings.transport {
            Transport::Tcp | Transport::Fabric if comm_topology.has_bootstrap() => {
                TransportTier::Network
            }
            _ if may_try_devices && comm_topology.allows_device_pools() => TransportTier::Device,
            _ => TransportTier::Host,
        };
        Self::new(context, comm_topology, tier, 0).expect("a tuner has a first layout")
    }

    fn new(
        context: &Context,
        comm_topology: Arc<CommTopology>,
        tier: TransportTier,
        retries: u32,
    ) -> Option<Self> {
        let mut layout = context.tuner.layout(&comm_topology, retries)?;
        layout.memory_kind =
            if tier == TransportTier::Device { MemoryKind::Device } else { MemoryKind::Host };
        layout.over_network = tier == TransportTier::Network;
        layout.work_queue = comm_topology.work_queue(layout.over_network);
        Some(Self { comm_topology, tier, layout, retries })
    }

    /// What to try after all ranks have agreed on `error`: less memory, or else the next tier.
    pub fn next(
        &self,
        context: &Context,
        error: &Error,
        fallbacks: &mut Fallbacks,
    ) -> Option<Self> {
        let comm_topology = &self.comm_topology;
        let reason = reason(error, comm_topology);
        if error.is_memory()
            && let Some(leaner) =
                Self::new(context, comm_topology.clone(), self.tier, self.retries + 1)
        {
            fallbacks.memory = Some(format!("has fewer channels and smaller chunks ({reason})"));
            return Some(leaner);
        }
        // A device that has run out of memory is an error, and no reason to run slowly.
        if !context.probes_links || error.root().requested().is_some() {
            return None;
        }
        let (tier, name) = match self.tier {
            TransportTier::Device => (TransportTier::Host, "shared host memory"),
            TransportTier::Host if comm_topology.has_bootstrap() => (TransportTier::Network, "TCP"),
            TransportTier::Host | TransportTier::Network => return None,
        };
        fallbacks.transport = Some(format!("falls back to {name} ({reason})"));
        fallbacks.memory = None;
        Self::new(context, comm_topology.clone(), tier, 0)
    }

    fn rank_memory(&self, args: &InitArgs) -> RankMemory {
        RankMemory {
            memory: args.context.memory.clone(),
            pools: args.context.pools.clone(),
            rank: args.rank,
            comm_topology: self.comm_topology.clone(),
            layout: self.layout,
        }
    }

    pub fn allocate(&self, args: &InitArgs) -> Result<BufferHandles> {
        // Later communicators need room too, so only the leanest layout may take most of it.
        let leaner = args.context.tuner.layout(&self.comm_topology, self.retries + 1);
        self.rank_memory(args).allocate(args.owner(), self.retries, leaner.is_some())
    }

    /// Imports the peers' memory, and sends each of the node's a probe.
    pub fn map_peers(
        &self,
        args: &InitArgs,
        local: Arc<LocalBuffers>,
        handles: Arc<PeerHandles>,
    ) -> Result<Arc<MappedPeers>> {
        let mapped = MappedPeers::import(self.rank_memory(args), local, handles)?;
        if args.context.probes_links {
            mapped.send_probes()?;
        }
        Ok(mapped)
    }

    /// Makes the communicator, once all ranks have mapped their peers. `number` tells this attempt
    /// from earlier ones.
    pub fn complete(
        &self,
        args: &InitArgs,
        mapped: Arc<MappedPeers>,
        number: u64,
        ofi_addresses: Option<OfiAddresses>,
        fallbacks: &Fallbacks,
    ) -> Result<Box<Communicator>> {
        mapped.close_exports();
        if args.context.probes_links {
            mapped.check_probes()?;
        }
        let dev_comm = DevComm {
            peers: mapped.peers.clone(),
            pools: RwLock::new(mapped.publish_pools()?),
            work_queue: mapped.work_queue(),
            transport: self.connect(args, &mapped, number, ofi_addresses)?,
            ..self.dev_comm_without_memory(args)
        };
        self.communicator(
            args,
            CommStatus::new(args.info(), dev_comm, Some(mapped), fallbacks.list()),
        )
    }

    /// Makes a communicator of one rank, which needs no memory.
    pub fn complete_alone(&self, args: &InitArgs) -> Result<Box<Communicator>> {
        let dev_comm = self.dev_comm_without_memory(args);
        self.communicator(args, CommStatus::new(args.info(), dev_comm, None, Vec::new()))
    }

    fn connect(
        &self,
        args: &InitArgs,
        mapped: &Arc<MappedPeers>,
        attempt: u64,
        ofi_addresses: Option<OfiAddresses>,
    ) -> Result<Option<Arc<dyn NetTransport>>> {
        let Some(bootstrap) = &args.rendezvous.bootstrap else { return Ok(None) };
        let transport = bootstrap.connect(EndpointConfig {
            id: args.id,
            attempt,
            rank: args.rank,
            comm_topology: self.comm_topology.clone(),
            layout: self.layout,
            ofi_addresses,
            device: args.context.device.clone(),
            peers: mapped.peers.clone(),
            comm_buffer: mapped.comm_buffer().range(),
            memory: mapped.clone(),
        })?;
        mapped.open_pool_to(&*transport);
        Ok(Some(transport))
    }

    fn dev_comm_without_memory(&self, args: &InitArgs) -> DevComm {
        let CommTopology { topology, options, .. } = &*self.comm_topology;
        DevComm {
            rank: args.rank,
            layout: self.layout,
            peers: Arc::default(),
            comm_topology: self.comm_topology.clone(),
            // Processes that are not time-sliced get the kernels and fences of separate GPUs.
            one_device: topology.ranks_per_device == args.ranks
                && self.layout.memory_kind == MemoryKind::Device
                && (topology.one_process || options.is_time_sliced),
            pools: RwLock::default(),
            work_queue: 0,
            timeout: args.context.config.timeout,
            transport: None,
        }
    }

    fn communicator(&self, args: &InitArgs, status: CommStatus) -> Result<Box<Communicator>> {
        // Whoever made the id may go, so from here on rank 0's process is the root.
        let rendezvous = args.rendezvous.rooted_at(self.comm_topology.address_of(0))?;
        Communicator::new(InitArgs { rendezvous, ..args.clone() }, status)
    }
}
