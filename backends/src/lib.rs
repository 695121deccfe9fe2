//! Real devices: the host's cores, and NVIDIA's, AMD's and Intel's GPUs.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.
#![allow(unsafe_code)]

mod backoff;
mod declarations;
pub mod gpu;
pub mod host;
pub mod level_zero;
mod machine;
mod mapping;
pub mod nccl_library;
pub mod net;
mod queues;
pub mod runtimes;
mod stepped;
pub mod termination;

pub use backoff::Backoff;
