//! Library profiles: tuners that make the engine plan and allocate as NCCL, RCCL or oneCCL does.

mod allocations;
mod data;
mod plans;
mod selection;
mod shape;
mod variables;

use ringwright_engine::tuner::LayoutRequest;
use std::sync::Arc;

use allocations::Reservations;
use data::{Data, Release};
use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::algorithms::{Algorithm, Resources};
use ringwright_engine::config::{CommOptions, Config};
use ringwright_engine::memory::{AllocPoint, MemoryModel, Reservation};
use ringwright_engine::plan::Protocol;
use ringwright_engine::protocol::layout::POOL_UNIT;
use ringwright_engine::protocol::{CommLayout, CommTopology, DevComm, ExecutionPlan};
use ringwright_engine::tuner::{DefaultTuner, MAX_P2P_BATCH, PlanQuery, Tuner};
use ringwright_types::names;
use ringwright_types::operation::Collective;
use ringwright_types::units::{GIB, MIB};
use shape::{Local, Shape};
use variables::{Scheme, Variables, VendorProtocol};

use crate::cluster::Cluster;
use crate::network::{Routing, SimNetwork};
use crate::timing::Wire;

const VENDORS: [&str; 3] = ["nccl", "rccl", "oneccl"];
const DEFAULT_BUFFER: u64 = 4 * MIB;
const DEFAULT_QUEUE_DEPTH: u32 = 65_536;
/// Room for every plan's slots. It is not the library's memory, and costs nothing.
const SCRATCH_BYTES: u64 = 64 * POOL_UNIT;
/// What starting and ending a kernel that reduces in the switch adds.
const NVLS_TIME: f64 = 12e-6;
/// A send or receive of up to this much for each channel goes with LL.
const SMALL_TRANSFER: u64 = 16 << 10;

/// A library, a version of it and its variables. The default is Ringwright itself.
#[derive(Clone, Debug, Default)]
pub struct Library {
    /// The vendor's entry, and the name with the version that is modelled.
    vendor: Option<(&'static Release, String)>,
    variables: Variables,
}

type Version = (u32, u32);

fn version(text: &str) -> Option<Version> {
    let mut numbers = text.trim_start_matches('v').split(['.', '+', '-']);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// A vendor's entries, oldest first.
fn releases(vendor: &str) -> Vec<(Version, &'static Release)> {
    let of_vendor = |release: &'static Release| {
        Some((version(release.name.strip_prefix(vendor)?.strip_prefix('-')?)?, release))
    };
    let mut releases: Vec<_> = Data::get().releases.values().filter_map(of_vendor).collect();
    releases.sort_by_key(|release| release.0);
    releases
}

impl Library {
    /// Reads `nccl`, `nccl-2.21.5` and the like. An unknown version comes with a warning.
    pub fn named(text: &str) -> Result<(Self, Option<String>), String> {
        let text = text.trim().to_lowercase();
        let (name, wanted) = text.split_once(['-', ' ']).unwrap_or((&text, ""));
        let names: Vec<_> =
            VENDORS.into_iter().chain(["ringwright"]).map(|name| (name, name)).collect();
        let releases = releases(names::choose("library", name, &names)?);
        let Some(&(oldest, first)) = releases.first() else {
            return if wanted.is_empty() {
                Ok((Self::default(), None))
            } else {
                Err("`ringwright` takes no version".into())
            };
        };
        let newest = version(&first.newest).unwrap_or(oldest);
        let asked = if wanted.is_empty() { Some(newest) } else { version(wanted) };
        let asked = asked.ok_or_else(|| {
            format!("`{}` is not a version like {}", wanted.escape_debug(), first.newest)
        })?;
        let used = asked.clamp(oldest, newest);
        let release =
            releases.iter().rfind(|release| release.0 <= used).map_or(first, |found| found.1);
        let label = format!("{name}-{}.{}", used.0, used.1);
        let warning = (used != asked).then(|| {
            format!(
                "{name} {}.{} is outside the known versions; {label} is used instead",
                asked.0, asked.1
            )
        });
        Ok((Self { vendor: Some((release, label)), variables: Variables::default() }, warning))
    }

    /// Each vendor with its oldest and newest versions, and those at which it changes.
    pub fn known() -> Vec<(&'static str, String)> {
        let describe = |vendor| {
            let releases = releases(vendor);
            let versions: Vec<_> =
                releases.iter().map(|((major, minor), _)| format!("{major}.{minor}")).collect();
            (
                vendor,
                format!(
                    "{} to {}; changes at {}",
                    versions[0],
                    releases[0].1.newest,
                    versions[1..].join(", ")
                ),
            )
        };
        VENDORS.map(describe).into()
    }

    pub fn name(&self) -> &str {
        self.vendor.as_ref().map_or("ringwright", |vendor| &vendor.1)
    }

    pub fn is_vendor(&self) -> bool {
        self.vendor.is_some()
    }

    fn has(&self, feature: fn(&Release) -> bool) -> bool {
        self.vendor.as_ref().is_some_and(|(release, _)| feature(release))
    }

    /// The slots of a work queue that graph capture poisons.
    pub fn faulty_queue_depth(&self) -> Option<u64> {
        let depth = self.variables.queue_depth.unwrap_or(DEFAULT_QUEUE_DEPTH);
        self.has(|release| release.has_old_work_queue).then_some(depth.into())
    }

    pub fn has_launch_race(&self) -> bool {
        self.has(|release| release.has_launch_race)
    }

    pub(crate) fn keeps_stale_mappings(&self) -> bool {
        self.has(|release| release.keeps_stale_mappings)
            && self.variables.mapping_cache != Some(false)
    }

    /// How long a NIC retries: seven times InfiniBand's timeout.
    pub(crate) fn retry_budget(&self) -> f64 {
        let usual = self.vendor.as_ref().map_or(20, |(release, _)| release.ib_timeout);
        7.0 * 4.096e-6 * 2f64.powi(self.variables.ib_timeout.unwrap_or(usual) as i32)
    }

    /// Applies a variable of the library's own. Returns false if it has no effect on it.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool, String> {
        if name.starts_with("RINGWRIGHT") {
            return Config::default()
                .set(name, value)
                .map(|()| self.vendor.is_none() || name == "RINGWRIGHT_TIMEOUT");
        }
        let is_read = match &self.vendor {
            Some((release, _)) => release.name.starts_with("oneccl") == name.starts_with("CCL_"),
            None => ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_P2P_DISABLE"].contains(&name),
        };
        if is_read { self.variables.set(name, value) } else { Ok(false) }
    }

    /// What Ringwright makes of the variables, as its C interface would.
    pub fn options(&self) -> CommOptions {
        CommOptions {
            max_blocks: self.variables.max_channels.unwrap_or(u32::MAX),
            allows_peer_access: !self.variables.p2p_disabled,
            ..CommOptions::default()
        }
    }

    /// Where a simulation of Ringwright on this cluster is not true of the real backends.
    pub fn caveats(&self, cluster: &Cluster) -> Vec<String> {
        let has_gpu = |is_it: fn(&str) -> bool| {
            cluster.nodes.iter().any(|(node, _)| is_it(&node.gpu.architecture))
        };
        let is_too_old = |architecture: &str| {
            let number = architecture.strip_prefix("sm").and_then(|number| number.parse().ok());
            number.is_some_and(|number: u32| number < 75)
        };
        let all = [
            (
                cluster.node_count() > 1 && cluster.network.kind.is_nvlink,
                "this predicts NVLink between nodes, which Ringwright does not use: a real group \
                 that spans nodes goes through their NICs, and is many times slower",
            ),
            (
                has_gpu(is_too_old),
                "Ringwright's kernels need sm75 or later, so they do not run on these GPUs",
            ),
        ];
        let true_ones = all.into_iter().filter(|(applies, _)| *applies && !self.is_vendor());
        true_ones.map(|(_, caveat)| caveat.into()).collect()
    }

    /// The cluster and the engine's settings as this library uses them.
    pub fn adapt(&self, cluster: &Cluster, config: Config) -> (Cluster, Config) {
        let mut cluster = cluster.clone();
        let mut own = Config::default();
        for (node, _) in &mut cluster.nodes {
            node.p2p &= !self.variables.p2p_disabled;
            node.gpu.context += self.vendor.as_ref().map_or(0, |(release, _)| release.kernels);
        }
        // Every channel has buffers of its own, so the engine's pool must never run out.
        own.timeout = config.timeout;
        own.pool_bytes = 4 * GIB;
        (cluster, if self.vendor.is_some() { own } else { config })
    }

    fn profile(&self, network: &Arc<SimNetwork>) -> Option<Arc<Profile>> {
        let release = self.vendor.as_ref()?.0;
        let variables = self.variables.clone();
        Some(Arc::new(Profile { release, variables, network: network.clone() }))
    }

    pub(crate) fn tuner(&self, network: &Arc<SimNetwork>) -> Arc<dyn Tuner> {
        match self.profile(network) {
            Some(profile) => profile,
            None => Arc::new(DefaultTuner),
        }
    }

    /// Ringwright needs no model, since the engine's own allocations are simulated.
    pub(crate) fn memory_model(&self, network: &Arc<SimNetwork>) -> Option<Arc<dyn MemoryModel>> {
        Some(self.profile(network)?)
    }
}

struct Profile {
    release: &'static Release,
    variables: Variables,
    network: Arc<SimNetwork>,
}

impl Profile {
    fn buffer_bytes(&self) -> u64 {
        self.variables.buffer_bytes.unwrap_or(DEFAULT_BUFFER)
    }

    fn wire(&self, shape: &Shape, protocol: VendorProtocol) -> Wire {
        let costs = &Data::get().protocols[protocol.name()];
        Wire {
            launch: self.release.launch,
            step: costs.step,
            network_step: costs.network_step
                + if protocol == VendorProtocol::Ll {
                    0.0
                } else {
                    self.network.cluster.network.kind.bulk_latency
                },
            network_share: 1.0,
            inflation: [costs.inflation, costs.network_inflation],
            channel_rate: Some(
                shape.generation.rates[protocol as usize]
                    * 1e9
                    * if shape.nodes > 1 { costs.network_share } else { 1.0 },
            ),
            slice: costs.slice as f64,
            has_handshake: false,
            routing: Routing {
                spreads: false,
                keeps_to_rail: shape.local == Local::Nvlink && shape.per_node > 1,
                through_host: false,
            },
        }
    }

    /// Sends and receives, and the collectives that are made of them.
    fn point_to_point(
        &self,
        call: &PlanQuery,
        shape: &Shape,
    ) -> (ExecutionPlan, VendorProtocol, Wire) {
        let bytes = call.operation.block_bytes();
        let mut layout = *call.layout;
        let peer_channels = shape.peer_channels[usize::from(shape.nodes > 1)];
        let protocol =
            if bytes <= SMALL_TRANSFER { VendorProtocol::Ll } else { VendorProtocol::Simple };
        layout.p2p_channels = if shape.nodes > 1 { peer_channels.max(2) } else { peer_channels };
        layout.resources.scratch_bytes = if call.role.is_some() {
            self.buffer_bytes().min(SCRATCH_BYTES) / 4
        } else {
            DEFAULT_BUFFER
        };
        layout.resources.channels = shape.p2p_channels.max(2);
        let call = PlanQuery { layout: &layout, ..*call };
        let execution_plan = match call.role.or((shape.ranks == 1).then_some(Role::Local)) {
            Some(role) => call.p2p_plan(role),
            None => call.execution_plan(
                Algorithm::Pairwise,
                Algorithm::Pairwise.plan(&call.request(Protocol::Staged)),
                None,
            ),
        };
        let mut wire = self.wire(shape, protocol);
        // Each send and receive is set up on its own, and a channel's two directions run side by side.
        wire.launch +=
            if call.role.is_none() { 0.6e-6 * f64::from(shape.ranks.min(16)) } else { 0.0 };
        wire.channel_rate =
            wire.channel_rate.map(|rate| if call.role.is_none() { 2.0 * rate } else { rate });
        wire.network_share = 0.5;
        // An eager send's handshake is the flag that follows its data.
        wire.has_handshake = execution_plan.plan.protocol == Protocol::Ll;
        (execution_plan, protocol, wire)
    }

    fn collective(&self, call: &PlanQuery, shape: &Shape) -> (ExecutionPlan, VendorProtocol, Wire) {
        let choice = selection::choose(self, shape, &call.operation);
        let mut wire = self.wire(shape, choice.protocol);
        let costs = &Data::get().protocols[choice.protocol.name()];
        let chunk = if choice.protocol == VendorProtocol::Simple {
            costs.chunk.min(self.buffer_bytes() / 2)
        } else {
            costs.chunk
        };
        let plan = plans::plan(&call.request(Protocol::Staged), shape, choice, chunk);
        let per_node = f64::from(shape.per_node);
        let doublings = f64::from(plan.channels).log2();
        wire.step += doublings * costs.crowding;
        wire.network_step +=
            doublings * costs.network_crowding * self.network.cluster.network.kind.message_time;
        match choice.scheme {
            Scheme::Ring | Scheme::Tree => {
                let share = if choice.scheme == Scheme::Tree { costs.tree_factor } else { 1.0 };
                wire.routing.spreads = true;
                wire.channel_rate = wire.channel_rate.map(|rate| rate * share);
                wire.inflation[0] /= shape.mesh_share;
            }
            // The plan passes every byte over a GPU's links twice; the switch spares nearly one pass.
            Scheme::Nvls | Scheme::NvlsTree => {
                wire.inflation[0] =
                    (per_node + 1.0) / (2.0 * (per_node - 1.0)) / shape.generation.nvls.0;
                wire.launch += NVLS_TIME;
                wire.channel_rate = Some(shape.generation.nvls.1 * 1e9);
            }
            // Blocks that take the same edge travel together.
            Scheme::Pat => {
                wire.network_share = f64::from(shape.ranks.ilog2() + 1) / f64::from(shape.ranks)
            }
        }
        (
            ExecutionPlan {
                algorithm: choice.scheme.name(),
                ..call.execution_plan(Algorithm::Ring, plan, None)
            },
            choice.protocol,
            wire,
        )
    }
}

impl Tuner for Profile {
    fn layout(&self, members: &CommTopology, request: LayoutRequest) -> Option<CommLayout> {
        let shape = Shape::new(self, members);
        let resources = Resources {
            channels: shape.channels.max(shape.p2p_channels).max(2),
            is_sequential: false,
            scratch_bytes: SCRATCH_BYTES,
            ll_channels: 0,
            ll_bytes: 0,
            eager_bytes: SMALL_TRANSFER,
            network: None,
        };
        (request.retries == 0).then_some(CommLayout {
            ranks: shape.ranks,
            resources,
            p2p_channels: shape.p2p_channels.max(2),
            p2p_batch_size: MAX_P2P_BATCH,
            inboxes: shape.ranks,
            inbox_entries: plans::SLOTS as u32 + 2,
            memory_kind: request.memory_kind,
            over_network: false,
            work_queue: None,
        })
    }

    fn execution_plan(&self, call: &PlanQuery) -> Arc<ExecutionPlan> {
        use Collective::{AllToAll, Gather, Scatter, SendRecv};
        let shape = Shape::new(self, call.comm_topology);
        let is_point_to_point = shape.ranks == 1
            || matches!(call.operation.collective, AllToAll | Gather | Scatter | SendRecv);
        let (execution_plan, protocol, wire) = if is_point_to_point {
            self.point_to_point(call, &shape)
        } else {
            self.collective(call, &shape)
        };
        execution_plan.compiled.get_or_init(|| Box::new(wire));
        Arc::new(ExecutionPlan { vendor_protocol: Some(protocol.name()), ..execution_plan })
    }
}

impl MemoryModel for Profile {
    fn reservations(&self, comm: &DevComm, point: AllocPoint) -> Vec<Reservation> {
        let shape = Shape::new(self, &comm.comm_topology);
        let mut reservations = Reservations::new(self, &shape, comm);
        match point {
            AllocPoint::Launch { work, is_captured } => reservations.before(work, is_captured),
            AllocPoint::Init => reservations.at_creation(),
        }
        reservations.list
    }
}
