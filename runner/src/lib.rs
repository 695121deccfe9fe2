//! Runs a workload, on the simulator or on real devices, and returns the raw results.
//! This crate is internal to Ringwright.
#![allow(unsafe_code)]

mod bottleneck;
mod capacity;
mod device_state;
mod job;
mod local_devices;
mod process_result;
mod rank;
mod rank_states;
mod real;
mod result;
mod simulate;

pub use bottleneck::{Bottleneck, Limit};
pub use device_state::DeviceState;
pub use local_devices::LocalDevices;
pub use rank::{Data, Fault, Prepared, Record};
pub use real::RunObserver;
pub use result::{Outcome, RunResult, Stall, Timeline};
pub use simulate::{EXACT_STEPS, SimOptions, seconds_without_waiting, simulate, simulate_workload};
