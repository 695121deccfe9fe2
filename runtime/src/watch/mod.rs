//! Snapshots of this process: taking them, serving them, and keeping them in files.

pub mod dump;
pub mod journal;
pub mod recording;
pub(crate) mod sampler;
pub mod socket;

pub use sampler::{Narrator, Sampler, set_narrator};
