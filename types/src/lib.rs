//! The vocabulary that all of Ringwright's crates share: operations, errors, units and names.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.

mod error;
mod limit;
pub mod names;
pub mod operation;
pub mod units;

pub use error::{Error, Result};
pub use limit::Limit;

/// A member's position in its communicator.
pub type Rank = u32;

/// A byte address as a device sees it.
pub type Address = u64;
