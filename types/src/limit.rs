//! What a machine rations besides device memory.

use crate::impl_names;
use crate::units::Bytes;

/// A resource of the host, the bus or the fabric that a library can run out of.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes of `/dev/shm`, for each node.
    #[strum(to_string = "shm")]
    SharedMemory,
    /// Bytes of host memory that a process registers with its NICs.
    #[strum(to_string = "memlock")]
    LockedMemory,
    /// A process's open files and sockets.
    #[strum(to_string = "descriptors")]
    Descriptors,
    /// Bytes of a GPU's memory that NICs can address.
    #[strum(to_string = "bar1")]
    Bar1,
    /// Multicast objects in a node's NVSwitches.
    #[strum(to_string = "multicast_slots")]
    MulticastSlots,
}

impl_names!(Limit, "limit");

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
