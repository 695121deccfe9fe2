//! The description of the switches between a cluster's nodes.

use ringwright_types::impl_names;
use strum::{Display, EnumMessage, VariantArray, VariantNames};

/// How switches are joined to NICs and to each other.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumMessage, VariantArray, VariantNames)]
pub enum Layout {
    /// A leaf joins the NICs of one number in neighbouring nodes.
    #[strum(to_string = "rail-optimised", serialize = "rail-optimized", serialize = "rail")]
    Rail,
    /// A leaf joins all NICs of neighbouring nodes.
    #[strum(to_string = "fat-tree")]
    FatTree,
    /// Like `Rail`, but no switch joins NICs of different numbers.
    #[strum(to_string = "rail-only")]
    RailOnly,
    /// The leaves of a pod are joined directly, and so are the pods.
    #[strum(to_string = "dragonfly")]
    Dragonfly,
}

impl_names!(Layout, "network topology");

impl Layout {
    pub fn has_rails(self) -> bool {
        matches!(self, Self::Rail | Self::RailOnly)
    }
}

/// How a switch divides traffic among its uplinks.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumMessage, VariantArray, VariantNames)]
pub enum LoadBalancing {
    /// Packet by packet, so that the uplinks act as one.
    #[strum(to_string = "adaptive")]
    Adaptive,
    /// Equal-cost multipath: a hash picks one uplink for each connection.
    #[strum(to_string = "ecmp")]
    Ecmp,
}

impl_names!(LoadBalancing, "routing");

/// Which of the fabric's nodes a job gets.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumMessage, VariantArray, VariantNames)]
pub enum Placement {
    /// The first ones, in order.
    #[strum(to_string = "compact")]
    Compact,
    /// Random ones, in random order. An NVLink domain stays together.
    #[strum(to_string = "scattered")]
    Scattered,
}

impl_names!(Placement, "placement");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Leaf,
    Pod,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Leaf => "leaf",
            Self::Pod => "pod",
        }
    }
}

/// The leaves, or the pods.
#[derive(Clone, Debug, PartialEq)]
pub struct Tier {
    /// The nodes under each. The last number holds for all further ones.
    pub nodes: Vec<u32>,
    /// What comes into the largest from below, over what its uplinks carry.
    pub oversubscription: f64,
    /// How many uplinks each has. Without it, an uplink is about as fast as a link from below.
    pub uplinks: Option<u32>,
}

impl Tier {
    pub fn of(nodes: u32) -> Self {
        Self { nodes: vec![nodes], oversubscription: 1.0, uplinks: None }
    }

    pub fn most_nodes(&self) -> u32 {
        self.nodes.iter().copied().max().unwrap_or(1)
    }

    /// For each of the fabric's first `count` nodes, the number of its leaf or pod.
    pub fn numbers(&self, count: u32) -> Vec<u32> {
        let sizes = self.nodes.iter().chain(self.nodes.last().into_iter().cycle());
        let members = |(number, &size)| std::iter::repeat_n(number, size as usize);
        (0..).zip(sizes).flat_map(members).take(count as usize).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fabric {
    pub layout: Layout,
    pub leaves: Tier,
    /// Without pods, one tier of spines joins all leaves.
    pub pods: Option<Tier>,
    pub load_balancing: LoadBalancing,
    pub placement: Placement,
    /// How many nodes it has, if those are more than the job's.
    pub nodes: u32,
    /// Whether its switches can reduce, with NVIDIA's SHARP.
    pub has_sharp: bool,
}

impl Fabric {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            leaves: Tier::of(if layout.has_rails() { 32 } else { 4 }),
            pods: None,
            load_balancing: LoadBalancing::Adaptive,
            placement: Placement::Compact,
            nodes: 0,
            has_sharp: false,
        }
    }
}
