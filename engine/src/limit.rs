//! What a machine rations besides device memory.

use crate::named_enum;
use crate::units::Bytes;

named_enum! {
    /// A resource of the host, the bus or the fabric that a library can run out of.
    #[non_exhaustive]
    Limit, "limit" {
        /// Bytes of `/dev/shm`, for each node.
        SharedMemory = "shm",
        /// Bytes of host memory that a process registers with its NICs.
        LockedMemory = "memlock",
        /// A process's open files and sockets.
        Descriptors = "descriptors",
        /// Bytes of a GPU's memory that NICs can address.
        Bar1 = "bar1",
        /// Multicast objects in a node's NVSwitches.
        MulticastSlots = "multicast_slots",
    }
}

impl Limit {
    /// Whether it counts bytes, so that a leaner communicator may still fit.
    pub fn is_bytes(self) -> bool {
        !matches!(self, Self::Descriptors | Self::MulticastSlots)
    }

    pub(crate) fn shortage(self, requested: u64, available: u64) -> String {
        let what = match self {
            Self::SharedMemory => "/dev/shm",
            Self::LockedMemory => "locked memory (ulimit -l)",
            Self::Descriptors => "file descriptors",
            Self::Bar1 => "BAR1",
            Self::MulticastSlots => "multicast slots",
        };
        let spell =
            |amount| if self.is_bytes() { Bytes(amount).to_string() } else { format!("{amount}") };
        format!("out of {what}: {} more needed, {} left", spell(requested), spell(available))
    }
}
