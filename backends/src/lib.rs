//! Real devices: the host's cores and NVIDIA GPUs. All of Ringwright's `unsafe` code is here.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.
#![allow(unsafe_code)]

mod backoff;
pub mod cuda;
pub mod host;
mod machine;
mod mapping;
pub mod net;
pub mod runtimes;
mod stepped;
pub mod termination;

pub use backoff::Backoff;
