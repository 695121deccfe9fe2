//! Real devices: the host's cores, and NVIDIA's, AMD's and Intel's GPUs.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.
#![allow(unsafe_code)]

pub mod gpu;
pub mod host;
mod host_driven;
mod kernel_abi;
pub mod level_zero;
mod location;
pub mod nccl_library;
mod queues;
mod raw;
mod timed_executor;
mod work_queue;
