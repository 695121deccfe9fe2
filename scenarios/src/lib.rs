//! The scenario format, the player that runs one on any device, and the reports.
//! This crate is internal to Ringwright; `docs/scenarios.md` describes the format.
#![allow(unsafe_code)]

pub mod against;
pub mod bench;
mod capacity;
pub mod compare;
mod copy_rate;
mod document;
pub mod examples;
pub mod import;
mod job;
mod lines;
mod listing;
mod machine;
mod model;
pub mod pairs;
pub mod planning;
mod player;
mod read;
pub mod report;
mod run;
mod scenario;
pub mod seeds;
mod simulate;
pub mod soak;
mod source;
pub mod sweep;
mod testimony;
pub mod topology;
pub mod transcript;
mod watch;

pub use document::BadInput;
pub use lines::refusal;
pub use listing::Listing;
pub use machine::Machine;
pub use read::schema::schema;
pub use read::{catalogue, load, parse};
pub use run::{Audience, run};
pub use scenario::Scenario;
pub use simulate::{SimOptions, simulate};
pub use source::printable;
