//! The links above the leaf switches, and the ones that traffic between two NICs takes.

use std::hash::BuildHasher;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{LinkId, wiring};
use crate::Time;
use crate::cluster::{Cluster, NodeType};
use crate::fabric::{Layout, Level, LoadBalancing, Placement, Tier};

const SWITCH_LATENCY: Time = 0.3e-6;
/// Each pair of a dragonfly's pods has links of its own.
const MAX_DRAGONFLY_PODS: u32 = 1024;
const MAX_UPLINKS: u64 = 1 << 23;

/// A node, and one of its NICs.
pub type Port = (u32, u32);

/// The traffic from one GPU to another.
#[derive(Clone, Copy, Hash)]
pub struct Connection {
    pub gpus: [u32; 2],
    /// The parts into which it is divided, each of which ECMP routes on its own.
    pub queue_pairs: u32,
}

#[derive(Clone, Copy, Default)]
struct Damage {
    /// That many of a switch's first uplinks are slow, and that many of its last are lost.
    slow: u32,
    lost: u32,
}

/// The uplinks of all leaves, or of all pods. Each has a link up and then a link down.
struct Uplinks {
    level: Level,
    first_link: LinkId,
    switches: u32,
    count: u32,
    /// Whether one link stands for all of a switch's.
    is_pooled: bool,
    total_rate: f64,
    damage: FxHashMap<u32, Damage>,
}

impl Uplinks {
    fn width(&self) -> u32 {
        if self.is_pooled { 1 } else { self.count }
    }

    fn end(&self) -> LinkId {
        self.first_link + 2 * self.switches * self.width()
    }

    fn link(&self, switch: u32, index: u32) -> LinkId {
        self.first_link + 2 * (switch * self.width() + index)
    }

    /// Both ends of a connection take the same spine, unless one has lost its link to it.
    fn pick(&self, switch: u32, hash: u64) -> LinkId {
        let live = self.count - self.damage.get(&switch).map_or(0, |damage| damage.lost);
        let index = hash as u32 % self.count;
        self.link(switch, if index < live { index } else { (hash >> 32) as u32 % live })
    }

    fn name(&self, link: LinkId) -> String {
        let offset = link - self.first_link;
        let switch = offset / 2 / self.width();
        let way = ["uplink", "downlink"][offset as usize % 2];
        let name = format!("{} {switch} {way}", self.level.name());
        if self.is_pooled { name } else { format!("{name} {}", offset / 2 % self.count) }
    }
}

pub struct Switches {
    layout: Layout,
    load_balancing: LoadBalancing,
    seed: u64,
    /// The leaves that one node's NICs are spread over.
    rails: u32,
    /// For each of the job's nodes, its group of leaves and its pod.
    places: Vec<[u32; 2]>,
    leaves: Uplinks,
    pods: Option<Uplinks>,
}

/// For each of the job's nodes, its number in the fabric.
fn place(cluster: &Cluster, fabric_nodes: u32, seed: u64) -> Vec<u32> {
    let size = cluster.nvlink_nodes;
    let nodes = cluster.node_count();
    let mut domains: Vec<_> = (0..(fabric_nodes / size).max(nodes.div_ceil(size))).collect();
    if cluster.network.fabric.placement == Placement::Scattered {
        domains.shuffle(&mut Pcg64Mcg::seed_from_u64(!seed));
    }
    (0..nodes).map(|node| domains[(node / size) as usize] * size + node % size).collect()
}

impl Switches {
    /// Appends its links' rates.
    pub fn new(cluster: &Cluster, seed: u64, rates: &mut Vec<f64>) -> Result<Self, String> {
        let fabric = &cluster.network.fabric;
        let most = |of: fn(&NodeType) -> u32| {
            cluster.nodes.iter().map(|(node, _)| of(node)).max().unwrap_or(0).max(1)
        };
        let rails = if fabric.layout.has_rails() { most(wiring::bonds) } else { 1 };
        let fabric_nodes =
            fabric.nodes.max(cluster.node_count().next_multiple_of(cluster.nvlink_nodes));
        let groups = fabric.leaves.numbers(fabric_nodes);
        let pods =
            fabric.pods.as_ref().map_or(vec![0; groups.len()], |pods| pods.numbers(fabric_nodes));
        let splits_a_leaf =
            |&node: &usize| groups[node] == groups[node - 1] && pods[node] != pods[node - 1];
        if let Some(node) = (1..groups.len()).find(splits_a_leaf) {
            return Err(format!(
                "a pod starts at node {node}, within a leaf; `nodes_per_pod` must take whole leaves, \
                 and `nodes_per_leaf` is {}",
                fabric.leaves.most_nodes()
            ));
        }

        let is_adaptive = fabric.load_balancing == LoadBalancing::Adaptive;
        let nic_rate = cluster.network.nic_rate();
        let mut add = |level, tier: &Tier, switches: u32, nics_below: f64, is_pooled| {
            let worth = nics_below / tier.oversubscription;
            let uplinks = Uplinks {
                level,
                first_link: rates.len() as LinkId,
                switches,
                count: tier.uplinks.unwrap_or((worth.round() as u32).max(1)),
                is_pooled,
                total_rate: worth * nic_rate,
                damage: FxHashMap::default(),
            };
            if u64::from(switches) * u64::from(uplinks.width()) > MAX_UPLINKS {
                return Err(format!("the fabric has more than the limit of {MAX_UPLINKS} uplinks"));
            }
            rates.resize(uplinks.end() as usize, uplinks.total_rate / f64::from(uplinks.width()));
            Ok(uplinks)
        };
        let count = |numbers: &[u32]| numbers.last().map_or(0, |last| last + 1);
        let nics_under =
            |tier: &Tier| f64::from(tier.most_nodes()) * f64::from(most(|node| node.nics));
        let is_dragonfly = fabric.layout == Layout::Dragonfly;
        let under_leaf = nics_under(&fabric.leaves) / f64::from(rails);
        let leaves =
            add(Level::Leaf, &fabric.leaves, count(&groups) * rails, under_leaf, is_adaptive)?;
        let planes = if fabric.layout == Layout::RailOnly { rails } else { 1 };
        let add_pods = |tier: &Tier| {
            let under_pod = nics_under(tier) / fabric.leaves.oversubscription / f64::from(planes);
            add(Level::Pod, tier, count(&pods) * planes, under_pod, is_adaptive || is_dragonfly)
        };
        let pod_uplinks = fabric.pods.as_ref().map(add_pods).transpose()?;
        if is_dragonfly && let Some(pods) = &pod_uplinks {
            rates.extend(global_rates(pods, is_adaptive)?);
        }
        let place_of = |node: u32| [groups[node as usize], pods[node as usize]];
        Ok(Self {
            layout: fabric.layout,
            load_balancing: fabric.load_balancing,
            seed,
            rails,
            places: place(cluster, fabric_nodes, seed).into_iter().map(place_of).collect(),
            leaves,
            pods: pod_uplinks,
        })
    }

    pub fn rail_of(&self, nic: u32) -> u32 {
        nic % self.rails
    }

    /// Whether two nodes are under the same leaves.
    pub fn are_neighbours(&self, a: u32, b: u32) -> bool {
        self.places[a as usize][0] == self.places[b as usize][0]
    }

    /// Visits each link with its share of the traffic. Returns the time in switches beyond the first.
    pub fn route(
        &self,
        ports: [Port; 2],
        connection: Connection,
        mut visit: impl FnMut(LinkId, f64),
    ) -> Time {
        let leaves =
            ports.map(|(node, nic)| self.places[node as usize][0] * self.rails + self.rail_of(nic));
        if leaves[0] == leaves[1] {
            return 0.0;
        }
        self.cross(&self.leaves, leaves, connection, &mut visit);
        let is_dragonfly = self.layout == Layout::Dragonfly;
        let [from, to] = ports.map(|(node, _)| self.places[node as usize][1]);
        let Some(pods) = self.pods.as_ref().filter(|_| from != to) else {
            return if is_dragonfly { SWITCH_LATENCY } else { 2.0 * SWITCH_LATENCY };
        };
        let planes = if self.layout == Layout::RailOnly { self.rails } else { 1 };
        let plane = ports[0].1 % planes;
        self.cross(pods, [from, to].map(|pod| pod * planes + plane), connection, &mut visit);
        if !is_dragonfly {
            return 4.0 * SWITCH_LATENCY;
        }
        let half_of = |pod| u32::from(pod >= pods.switches / 2);
        match self.load_balancing {
            LoadBalancing::Ecmp => visit(pods.end() + from * pods.switches + to, 1.0),
            _ if half_of(from) != half_of(to) => visit(pods.end() + half_of(from), 1.0),
            _ => {}
        }
        3.0 * SWITCH_LATENCY
    }

    fn cross(
        &self,
        uplinks: &Uplinks,
        [from, to]: [u32; 2],
        connection: Connection,
        visit: &mut impl FnMut(LinkId, f64),
    ) {
        if uplinks.is_pooled {
            visit(uplinks.link(from, 0), 1.0);
            visit(uplinks.link(to, 0) + 1, 1.0);
            return;
        }
        let share = 1.0 / f64::from(connection.queue_pairs);
        for queue_pair in 0..connection.queue_pairs {
            let key = (self.seed, uplinks.level as u8, connection.gpus, queue_pair);
            // The generator mixes the hash, which alone spreads neighbours more evenly than a switch.
            let hash = Pcg64Mcg::seed_from_u64(FxBuildHasher.hash_one(key)).random();
            visit(uplinks.pick(from, hash), share);
            visit(uplinks.pick(to, hash) + 1, share);
        }
    }

    /// How many leaves or pods there are.
    pub fn count(&self, level: Level) -> u32 {
        match level {
            Level::Leaf => self.leaves.switches,
            Level::Pod => self.pods.as_ref().map_or(0, |pods| pods.switches),
        }
    }

    /// Multiplies the rates of `count` more of a switch's uplinks, which a factor of 0 takes away.
    /// Returns the links that have become slower.
    pub fn slow_down(
        &mut self,
        (level, switch): (Level, u32),
        count: u32,
        factor: f64,
        rates: &mut [f64],
    ) -> Result<Vec<LinkId>, String> {
        let uplinks = match &mut self.pods {
            Some(pods) if level == Level::Pod => pods,
            _ => &mut self.leaves,
        };
        let damage = uplinks.damage.entry(switch).or_default();
        let first = damage.slow;
        *if factor == 0.0 { &mut damage.lost } else { &mut damage.slow } += count;
        if damage.lost >= uplinks.count || damage.lost + damage.slow > uplinks.count {
            return Err(format!(
                "{} {switch} has {} uplinks, which is too few for its faults; one must be left",
                level.name(),
                uplinks.count
            ));
        }
        let loss = (1.0 - factor) * uplinks.total_rate / f64::from(uplinks.count);
        let (indices, loss) = match uplinks.is_pooled {
            true => (0..1, loss * f64::from(count)),
            false if factor == 0.0 => (0..0, 0.0),
            false => (first..first + count, loss),
        };
        let up = indices.map(|index| uplinks.link(switch, index));
        let links: Vec<_> = up.flat_map(|link| [link, link + 1]).collect();
        for &link in &links {
            rates[link as usize] -= loss;
        }
        Ok(links)
    }

    /// `None` for a link of a node.
    pub fn link_name(&self, link: LinkId) -> Option<String> {
        if link < self.leaves.end() {
            return (link >= self.leaves.first_link).then(|| self.leaves.name(link));
        }
        let pods = self.pods.as_ref()?;
        Some(match link.checked_sub(pods.end()) {
            None => pods.name(link),
            Some(_) if self.load_balancing == LoadBalancing::Adaptive => {
                "the links between the halves of the dragonfly".into()
            }
            Some(pair) => format!("pod {} to pod {}", pair / pods.switches, pair % pods.switches),
        })
    }
}

/// A dragonfly divides a pod's uplinks among the other pods. Without adaptive routing, traffic takes
/// only its own pair's. With it, traffic detours through other pods until the bisection is full.
fn global_rates(pods: &Uplinks, is_adaptive: bool) -> Result<Vec<f64>, String> {
    let count = pods.switches;
    if count > MAX_DRAGONFLY_PODS {
        return Err(format!("a dragonfly may have {MAX_DRAGONFLY_PODS} pods, not {count}"));
    }
    let pair_rate = pods.total_rate / f64::from(count.max(2) - 1);
    let pairs_across = (count / 2 * count.div_ceil(2)).max(1);
    Ok(match is_adaptive {
        true => vec![pair_rate * f64::from(pairs_across); 2],
        false => vec![pair_rate; (count * count) as usize],
    })
}
