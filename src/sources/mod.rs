//! Where `top` gets its snapshots.

pub mod folder;
pub mod ras;
pub mod recording;
pub mod sockets;
