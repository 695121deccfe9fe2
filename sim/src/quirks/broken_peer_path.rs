//! What becomes of a library that uses a broken path between GPUs without having tried it.

use ringwright_engine::protocol::MemoryKind;

use super::{Defect, Launching, Quirk, Symptom};

pub struct BrokenPeerPath(pub Quirk);

impl Defect for BrokenPeerPath {
    fn strike(&mut self, Launching { launch, .. }: &Launching) -> Option<Symptom> {
        let (seat, members) = (launch.dev_comm, &launch.dev_comm.comm_topology);
        let device = |rank: u32| members.locations[rank as usize].device;
        let has_peers =
            members.local_ranks(seat.rank).iter().any(|&mate| device(mate) != device(seat.rank));
        (has_peers && seat.layout.memory_kind == MemoryKind::Device).then(|| Symptom {
            cause: format!("the kernel's flags never reach its peers: {}", self.0.description()),
            remedies: self.0.remedies(),
        })
    }
}
