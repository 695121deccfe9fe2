//! What the kernel says of itself. Whatever cannot be read is unknown.

use std::io::Read;
use std::path::Path;

use ringwright_types::Limit;
use ringwright_types::units::{Bytes, GIB, MIB};
use rustix::process::{Resource, getrlimit};

use super::{Check, Status};

/// The files under one root, which for the machine itself is `/`.
pub struct System<'a>(pub &'a Path);

#[derive(Debug, PartialEq)]
pub struct Nic {
    pub kind: &'static str,
    pub gigabits: u32,
}

impl System<'_> {
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        std::fs::read_to_string(self.0.join(path)).ok().map(|text| text.trim().to_owned())
    }

    /// A file of each entry of a folder.
    fn read_each(&self, folder: &str, file: &str) -> Option<Vec<String>> {
        let entries = std::fs::read_dir(self.0.join(folder)).ok()?.flatten();
        Some(entries.filter_map(|entry| self.read(entry.path().join(file))).collect())
    }

    pub fn iommu(&self) -> Check {
        let check = |status, detail: &str| Check::new("IOMMU", status, detail);
        match self.read_each("sys/kernel/iommu_groups", "type") {
            None => check(Status::Unknown, "/sys/kernel/iommu_groups cannot be read"),
            Some(types) if types.is_empty() => check(Status::Ok, "off, or not visible from here"),
            Some(types) if types.iter().any(|kind| kind.starts_with("DMA")) => check(
                Status::Advice,
                "it translates DMA, which can slow or break copies between GPUs",
            )
            .remedy("On bare metal, boot with iommu=pt or turn the IOMMU off."),
            Some(_) => check(Status::Ok, "pass-through"),
        }
    }

    fn kernel_config(&self) -> Option<String> {
        let packed = std::fs::File::open(self.0.join("proc/config.gz")).ok().and_then(|file| {
            let mut text = String::new();
            flate2::read::GzDecoder::new(file).take(16 * MIB).read_to_string(&mut text).ok()?;
            Some(text)
        });
        packed.or_else(|| {
            self.read(format!("boot/config-{}", self.read("proc/sys/kernel/osrelease")?))
        })
    }

    pub fn kernel_options(&self) -> Check {
        let check = |status, detail: &str| Check::new("kernel options", status, detail);
        let Some(config) = self.kernel_config() else {
            return check(
                Status::Unknown,
                "neither /proc/config.gz nor /boot/config-* can be read",
            );
        };
        let is_on = |name: &str| config.lines().any(|line| line.strip_prefix(name) == Some("=y"));
        // Only the out-of-tree driver states a version.
        let is_in_tree = self.0.join("sys/module/amdgpu").exists()
            && self.read("sys/module/amdgpu/version").is_none();
        let options = ["CONFIG_PCI_P2PDMA", "CONFIG_DMABUF_MOVE_NOTIFY", "CONFIG_HSA_AMD_P2P"];
        let states = options
            .map(|name| format!("{} {}", &name[7..], if is_on(name) { "on" } else { "off" }));
        if is_in_tree && is_on(options[1]) && is_on(options[2]) {
            return check(
                Status::Advice,
                "the in-tree amdgpu offers peer access, but may fail to export handles",
            )
            .remedy(ringwright_sim::quirks::Quirk::IpcExportFails.remedies()[0]);
        }
        check(Status::Ok, &states.join(", "))
    }

    /// The RDMA ports that are up.
    pub fn nics(&self) -> Vec<Nic> {
        let entries =
            std::fs::read_dir(self.0.join("sys/class/infiniband")).into_iter().flatten().flatten();
        let nic = |entry: std::fs::DirEntry| {
            let port = |file: &str| self.read(entry.path().join("ports/1").join(file));
            let kind = match &*port("link_layer")? {
                "InfiniBand" => "infiniband",
                "Ethernet" => "roce",
                _ => "efa",
            };
            let gigabits = port("rate")?.split(' ').next()?.parse::<f64>().ok()? as u32;
            (port("state")?.contains("ACTIVE") && gigabits > 0).then_some(Nic { kind, gigabits })
        };
        let mut nics: Vec<_> = entries.filter_map(nic).collect();
        nics.sort_by_key(|nic| (std::cmp::Reverse(nic.gigabits), nic.kind));
        nics
    }
}

/// The limits that this process has. One that is missing is unknown, and `u64::MAX` is none.
pub fn limits() -> Vec<(Limit, u64)> {
    let shm = rustix::fs::statvfs("/dev/shm")
        .ok()
        .map(|found| found.f_blocks.saturating_mul(found.f_frsize));
    let locked = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    // Libraries raise the soft limit themselves.
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let shm = shm.map(|bytes| (Limit::SharedMemory, if bytes == 0 { u64::MAX } else { bytes }));
    shm.into_iter().chain([(Limit::LockedMemory, locked), (Limit::Descriptors, files)]).collect()
}

pub fn judge_limits(limits: &[(Limit, u64)], has_rdma: bool) -> [Check; 3] {
    let wanted = [
        (
            Limit::SharedMemory,
            "/dev/shm",
            GIB,
            "Make /dev/shm 1 GiB or more; in Docker, with --shm-size.",
        ),
        (
            Limit::LockedMemory,
            "locked memory",
            if has_rdma { GIB } else { 0 },
            "RDMA needs `ulimit -l unlimited`; in Docker, --ulimit memlock=-1.",
        ),
        (Limit::Descriptors, "open files", 8192, "Raise the hard limit of `ulimit -n`."),
    ];
    wanted.map(|(limit, name, least, remedy)| {
        let spell = |amount: u64| {
            if limit.is_bytes() { Bytes(amount).to_string() } else { amount.to_string() }
        };
        match limits.iter().find(|each| each.0 == limit).map(|each| each.1) {
            None => Check::new(name, Status::Unknown, "it cannot be read"),
            Some(u64::MAX) => Check::new(name, Status::Ok, "no limit"),
            Some(amount) if amount < least => {
                Check::new(name, Status::Advice, spell(amount)).remedy(remedy)
            }
            Some(amount) => Check::new(name, Status::Ok, spell(amount)),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_missing_is_unknown_and_what_is_there_is_judged() {
        let root = tempfile::tempdir().unwrap();
        let system = System(root.path());
        assert_eq!([system.iommu().status, system.kernel_options().status], [Status::Unknown; 2]);
        for (path, text) in [
            ("sys/kernel/iommu_groups/4/type", "DMA-FQ\n"),
            ("proc/sys/kernel/osrelease", "6.12.3\n"),
            ("boot/config-6.12.3", "CONFIG_HSA_AMD_P2P=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"),
            ("sys/module/amdgpu/refcnt", "1"),
            ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "Ethernet\n"),
            ("sys/class/infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)\n"),
            ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
        ] {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        assert_eq!([system.iommu().status, system.kernel_options().status], [Status::Advice; 2]);
        assert_eq!(system.nics(), [Nic { kind: "roce", gigabits: 200 }]);
        let small = [(Limit::SharedMemory, 64 * MIB), (Limit::LockedMemory, 8 * MIB)];
        let statuses = |has_rdma| judge_limits(&small, has_rdma).map(|check| check.status);
        assert_eq!(statuses(true), [Status::Advice, Status::Advice, Status::Unknown]);
        assert_eq!(statuses(false)[1], Status::Ok);
    }
}
