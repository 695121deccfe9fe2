//! The out-of-band exchange by which ranks set a communicator up.
//!
//! All of it is built from one operation, an all-gather of small messages, which is called a round.

mod net_probe;
mod network;
mod rendezvous;
mod round;

pub use net_probe::NET_PROBE_DEADLINE;
pub(crate) use net_probe::{NetChoice, NetProbe};
pub use network::{Bootstrap, BootstrapRequest, Completion, EndpointConfig, OfiAddresses};
pub use rendezvous::{AllGatherRequest, Rendezvous};
pub use round::{FailedRounds, RankAndSize, RoundId, check_claim};
