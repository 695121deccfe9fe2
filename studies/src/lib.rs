//! What the commands do with runs: one run, benchmarks, sweeps, layout searches, comparisons with
//! logs, and the soak. This crate is internal to Ringwright.
#![allow(unsafe_code)]

pub mod against;
#[cfg(test)]
mod agreement;
pub mod bench;
pub mod compare;
mod copy_rate;
#[cfg(test)]
mod fabric_properties;
pub mod live_speeds;
pub mod pairs;
pub mod planning;
pub mod seeds;
mod single;
pub mod soak;
pub mod sweep;

pub use single::{run, simulate};
