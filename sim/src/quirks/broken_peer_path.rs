//! What becomes of a library that uses a broken path between GPUs without having tried it.

use ringwright_engine::device::Residence;

use super::{Defect, Launching, Quirk, Symptom};

pub struct BrokenPeerPath(pub Quirk);

impl Defect for BrokenPeerPath {
    fn strike(&mut self, Launching { launch, .. }: &Launching) -> Option<Symptom> {
        let (seat, members) = (launch.seat, &launch.seat.members);
        let device = |rank: u32| members.locations[rank as usize].device;
        let has_peers =
            members.node_of(seat.rank).iter().any(|&mate| device(mate) != device(seat.rank));
        (has_peers && seat.layout.residence == Residence::Device).then(|| Symptom {
            cause: format!("the kernel's flags never reach its peers: {}", self.0.description()),
            remedies: self.0.remedies(),
        })
    }
}
