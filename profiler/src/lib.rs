//! The library that `ringwright watch` adds to a job on NCCL or RCCL. This crate is internal to Ringwright.
//!
//! As a profiler plugin, it notes each call and each channel's start and end in atomic words, so no
//! thread of NCCL's waits for it. Preloaded, it also sees NCCL's allocations. A thread of its own turns
//! both into snapshots.
#![allow(unsafe_code, reason = "it implements and calls C interfaces")]

mod abi;
mod allocations;
mod call_log;
mod calls;
mod communicators;
mod events;
mod gpu;
mod graphs;
mod handle;
mod interpose;
mod loader;
mod next_plugin;
mod plugin;
mod python;
mod sampler;
