//! A deterministic discrete-event cluster whose GPUs implement the engine's `Device` trait.
//! This crate is internal to Ringwright.

pub mod catalogue;
pub mod cluster;
mod device;
mod entries;
pub mod fabric;
pub mod faults;
mod flow;
mod interconnect;
pub mod library;
mod memory;
pub mod network;
mod products;
pub mod quirks;
mod timing;
mod twin;
mod world;

pub use device::Simulation;
pub use world::{FaultEvent, Fidelity, History, SimSettings, StreamActivity, Usage};

/// Simulated time, in seconds.
pub type Time = f64;
