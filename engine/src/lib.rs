//! The collective engine: plans, algorithms, communicators and the memory ledger.
//!
//! The engine does no I/O. It reads no clock, starts no thread and opens no socket, so the same
//! code drives real devices and the simulator. This crate is internal to Ringwright; programs use
//! `ringwright-runtime`.

pub mod algorithms;
pub mod arena;
pub mod arithmetic;
pub mod check;
pub mod communicator;
pub mod config;
pub mod context;
pub mod desk;
pub mod device;
pub mod error;
pub mod lane;
pub mod launch;
pub mod ledger;
pub mod limit;
pub mod operation;
pub mod plan;
pub mod policy;
mod pool;
pub mod progress;
pub mod snapshot;
pub mod topology;
pub mod units;

pub use error::{Error, Result};

/// A member's position in its communicator.
pub type Rank = u32;

/// A byte address as a device sees it.
pub type Address = u64;
