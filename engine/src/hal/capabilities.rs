//! What a device can do.

use crate::protocol::ExecMode;
use crate::topology::{Links, Location};

#[derive(Clone, Debug)]
pub struct Capabilities {
    pub name: String,
    pub location: Location,
    pub links: Links,
    /// The channels that fill the device's links when one rank has it to itself.
    pub channels: u32,
    /// The channels that can wait for each other at once, over all ranks and streams. It is `None`
    /// where a waiting channel occupies nothing.
    pub resident_channels: Option<u32>,
    /// The streams that can make progress independently.
    pub queues: u32,
    /// How a user gets more of those streams, as the end of an error message.
    pub queues_remedy: &'static str,
    /// Whether the driver claims that the devices of a node can reach each other's memory.
    pub peer_access: bool,
    /// Whether peers' memory keeps its owner's address, so that executors need no table of it.
    pub one_address_space: bool,
    pub exec_mode: ExecMode,
}

/// The channels that fill a GPU's links, and leave most multiprocessors to the program.
pub fn gpu_channels(multiprocessors: u32, has_own_links: bool) -> u32 {
    // GPUs of this size have more link bandwidth than 32 channels can fill.
    if has_own_links && multiprocessors >= 144 {
        return 64;
    }
    (multiprocessors / 4).min(32)
}
