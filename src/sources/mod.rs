//! Where `top` gets its snapshots.

pub mod files;
pub mod live;
