//! Which of a machine's NICs a GPU takes.

use ringwright_engine::bootstrap::NetworkRequest;
use ringwright_os::pci::PciDevice;

/// More would only lengthen the proxy's round.
const MAX_NICS: usize = 8;

pub struct Candidate {
    pub location: Option<PciDevice>,
    /// Bytes a second.
    pub rate: f64,
}

/// The indices of the device's NICs. There must be a candidate.
pub fn choose(candidates: &[Candidate], request: &NetworkRequest) -> Vec<usize> {
    let address = request.device.capabilities().pci_address;
    let gpu = address.and_then(|address| PciDevice::find(&address.to_string()));
    match gpu.filter(|_| candidates.iter().any(|candidate| candidate.location.is_some())) {
        Some(gpu) => share_of(&gpu, &gpu.gpus_of_vendor(), candidates),
        None => vec![request.local_rank % candidates.len()],
    }
}

/// A number that is the same for the same choice.
pub fn id_of(chosen: &[usize]) -> u64 {
    chosen.iter().fold(0, |bits, index| bits | 1 << (index % 64))
}

/// Whether it is Amazon's, whose only RDMA NIC is EFA.
pub fn is_efa(nic: &PciDevice) -> bool {
    nic.attribute("vendor").is_some_and(|vendor| vendor == "0x1d0f")
}

/// The fastest of the NICs that are nearest to a GPU.
fn nearest(gpu: &PciDevice, candidates: &[Candidate]) -> Vec<usize> {
    let rank_of = |candidate: &Candidate| {
        let distance = gpu.distance_to(candidate.location.as_ref()?);
        Some((distance, std::cmp::Reverse(candidate.rate as u64)))
    };
    let best = candidates.iter().filter_map(rank_of).min();
    (0..candidates.len()).filter(|&index| rank_of(&candidates[index]) == best).collect()
}

/// GPUs with the same nearest NICs divide them. That depends on no communicator, so every process
/// of the machine comes to the same division.
fn share_of(gpu: &PciDevice, gpus: &[PciDevice], candidates: &[Candidate]) -> Vec<usize> {
    let own = nearest(gpu, candidates);
    let rivals: Vec<_> = gpus.iter().filter(|other| nearest(other, candidates) == own).collect();
    let position = rivals.iter().position(|other| *other == gpu).unwrap_or(0);
    let first = position * own.len() / rivals.len().max(1);
    let end = (position + 1) * own.len() / rivals.len().max(1);
    own[first..end.clamp(first + 1, first + MAX_NICS)].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The NICs that each GPU takes. A device is given by its path below the root complexes.
    fn shares(gpus: &[String], nics: &[(String, f64)]) -> Vec<Vec<usize>> {
        let root = tempfile::tempdir().unwrap();
        let device = |path: &String| {
            let folder = root.path().join(format!("pci{path}"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("numa_node"), &path[..1]).unwrap();
            PciDevice::at(&folder).unwrap()
        };
        let gpus: Vec<_> = gpus.iter().map(device).collect();
        let candidate =
            |(path, rate): &(String, f64)| Candidate { location: Some(device(path)), rate: *rate };
        let candidates: Vec<_> = nics.iter().map(candidate).collect();
        gpus.iter().map(|gpu| share_of(gpu, &gpus, &candidates)).collect()
    }

    #[test]
    fn a_gpu_takes_the_nic_on_its_switch_and_not_one_for_storage() {
        let gpus = ["0a/port/switch/gpu", "0b/port/switch/gpu", "1a/port/switch/gpu"];
        let nics =
            ["0a/port/switch/nic", "0a/other/nic", "0b/port/switch/nic", "1a/port/switch/nic"];
        let chosen = shares(&gpus.map(String::from), &nics.map(|path| (path.into(), 50e9)));
        assert_eq!(chosen, [[0], [2], [3]]);
    }

    #[test]
    fn eight_gpus_take_all_32_nics_as_on_aws_p5() {
        let switch = |number: usize| format!("{}x{}/port/switch", number / 2, number);
        let gpus: Vec<_> = (0..8).map(|gpu| format!("{}/gpu{gpu}", switch(gpu / 2))).collect();
        let nics: Vec<_> =
            (0..32).map(|nic| (format!("{}/nic{nic}", switch(nic / 8)), 12.5e9)).collect();
        assert_eq!(shares(&gpus, &nics).concat(), Vec::from_iter(0..32));
    }

    #[test]
    fn gpus_without_a_switch_share_the_fastest_nics_of_their_socket() {
        let gpus = ["0a/gpu", "0b/gpu", "1a/gpu", "1b/gpu"].map(String::from);
        let nics = [("0c/nic", 3e9), ("0d/nic", 25e9), ("1c/nic", 25e9), ("1d/nic", 25e9)];
        let chosen = shares(&gpus, &nics.map(|(path, rate)| (path.into(), rate)));
        assert_eq!(chosen, [[1], [1], [2], [3]]);
    }
}
