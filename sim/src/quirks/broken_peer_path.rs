//! What becomes of a library that uses a broken path between GPUs without having tried it.

use ringwright_engine::protocol::MemoryKind;

use super::{Defect, Launching, Quirk, Symptom};

pub struct BrokenPeerPath(pub Quirk);

impl Defect for BrokenPeerPath {
    fn on_launch(&mut self, Launching { launch, .. }: &Launching) -> Option<Symptom> {
        let comm = launch.dev_comm;
        let members = &launch.dev_comm.comm_topology;
        let device = |rank: u32| members.locations[rank as usize].device;
        let has_peers =
            members.local_ranks(comm.rank).iter().any(|&peer| device(peer) != device(comm.rank));
        (has_peers && comm.layout.memory_kind == MemoryKind::Device).then(|| Symptom {
            cause: format!("the kernel's flags never reach its peers: {}", self.0.description()),
            remedies: self.0.remedies(),
        })
    }
}
