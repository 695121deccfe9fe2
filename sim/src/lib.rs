//! A deterministic discrete-event cluster whose GPUs implement the engine's `Device` trait.
//! This crate is internal to Ringwright.

pub mod catalogue;
pub mod cluster;
mod device;
pub mod fabric;
mod memory;
mod world;

pub use device::Simulation;
pub use world::Options;

/// Simulated time, in seconds.
pub type Time = f64;
