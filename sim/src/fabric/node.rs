//! The links inside one type of node, and the routes over them.

use crate::Time;
use crate::catalogue::Interconnect;
use crate::cluster::{Network, NodeType};

const PCIE_LATENCY: Time = 0.5e-6;
const SOCKET_LATENCY: Time = 0.3e-6;
/// A write to the device's own memory, until another block sees it.
const MEMORY_LATENCY: Time = 0.6e-6;

#[derive(Clone, Debug)]
pub struct Link {
    pub name: String,
    pub rate: f64,
}

/// Links are numbered within the node.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub links: Vec<u32>,
    pub latency: Time,
}

/// A pair of links: away from the GPU or NIC, and towards it.
#[derive(Clone, Copy)]
struct Duplex {
    out: u32,
    back: u32,
}

pub struct Node {
    pub links: Vec<Link>,
    /// By source GPU, then destination GPU.
    pub between: Vec<Vec<Route>>,
    /// For each GPU, the route out to the network and the route in from it.
    pub network: Vec<[Route; 2]>,
}

struct Wiring {
    links: Vec<Link>,
}

impl Wiring {
    fn link(&mut self, name: String, rate: f64) -> u32 {
        self.links.push(Link { name, rate });
        self.links.len() as u32 - 1
    }

    fn duplex(&mut self, count: u32, name: impl Fn(u32) -> String, rate: f64) -> Vec<Duplex> {
        let mut pair = |index| Duplex {
            out: self.link(format!("{} out", name(index)), rate),
            back: self.link(format!("{} in", name(index)), rate),
        };
        (0..count).map(&mut pair).collect()
    }
}

impl Node {
    /// Link `g` is the memory of GPU `g`.
    pub fn new(node: &NodeType, network: &Network) -> Self {
        let (gpu, gpus) = (&node.gpu, node.gpus);
        let mut wiring = Wiring { links: Vec::new() };
        for index in 0..gpus {
            wiring.link(format!("GPU {index} memory"), gpu.memory_rate);
        }
        let ports = wiring.duplex(
            gpus,
            |index| format!("GPU {index} {}", node.interconnect),
            gpu.link_rate,
        );
        let pcie = wiring.duplex(gpus, |index| format!("GPU {index} PCIe"), gpu.pcie_rate);
        let nics = wiring.duplex(
            node.nics,
            |index| format!("NIC {index}"),
            network.kind.speed * network.kind.efficiency,
        );
        let socket_of = |index: u32| index * node.sockets / gpus;
        let mut route = |from: u32, to: u32| {
            let (f, t) = (from as usize, to as usize);
            let crossing = if socket_of(from) == socket_of(to) { 0.0 } else { SOCKET_LATENCY };
            match node.interconnect {
                _ if from == to => Route { links: Vec::new(), latency: MEMORY_LATENCY },
                _ if !node.p2p => Route {
                    links: vec![pcie[f].out, pcie[t].back],
                    latency: 4.0 * PCIE_LATENCY + crossing,
                },
                Interconnect::Pcie | Interconnect::PcieSwitch => Route {
                    links: vec![pcie[f].out, pcie[t].back],
                    latency: 2.0 * PCIE_LATENCY + crossing,
                },
                Interconnect::NvSwitch => {
                    Route { links: vec![ports[f].out, ports[t].back], latency: gpu.link_latency }
                }
                _ => {
                    let pair = wiring.link(
                        format!("GPU {from} to GPU {to}"),
                        gpu.link_rate / f64::from(gpus - 1),
                    );
                    Route { links: vec![pair], latency: gpu.link_latency }
                }
            }
        };
        let between = (0..gpus).map(|from| (0..gpus).map(|to| route(from, to)).collect()).collect();
        let to_network = |index: u32| {
            let (nic, slot) = (nics[(index * node.nics / gpus) as usize], pcie[index as usize]);
            [vec![slot.out, nic.out], vec![nic.back, slot.back]]
                .map(|links| Route { links, latency: PCIE_LATENCY })
        };
        Self { links: wiring.links, between, network: (0..gpus).map(to_network).collect() }
    }
}
