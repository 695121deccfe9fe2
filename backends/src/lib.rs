//! Real devices: the host's cores, and NVIDIA's, AMD's and Intel's GPUs.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.
#![allow(unsafe_code)]

mod declarations;
pub mod gpu;
pub mod host;
mod host_driven;
pub mod level_zero;
mod location;
pub mod nccl_library;
mod queues;
mod timed_executor;
