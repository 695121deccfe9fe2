//! Ringwright behind NCCL's C interface. `docs/jobs.md` says what differs from NCCL.
//!
//! Every function trusts its pointers as NCCL's does, but for null ones and for handles.
#![allow(unsafe_code, non_snake_case)]

mod calls;
mod comm;
mod extras;
mod group;
mod lifecycle;
mod log;
mod place;
mod status;
mod watchdog;
