//! The scenario format, the player that runs one on any device, and the reports.
//! This crate is internal to Ringwright; `docs/scenarios.md` describes the format.

pub mod bench;
mod copy_rate;
mod document;
pub mod examples;
mod player;
mod read;
pub mod report;
mod run;
mod scenario;
mod simulate;
mod source;

pub use document::BadInput;
pub use read::load;
pub use run::{Machine, run};
pub use scenario::Scenario;
pub use simulate::{SimOptions, simulate};
