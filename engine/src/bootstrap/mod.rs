//! The out-of-band exchange by which ranks set a communicator up.
//!
//! All of it is built from one operation, an all-gather of small messages, which is called a round.

mod network;
mod network_choice;
mod rendezvous;
mod round;

pub use network::{
    Bootstrap, BootstrapRequest, EndpointConfig, NetworkKind, NetworkOffer, NetworkRequest,
};
pub(crate) use network_choice::{ChosenNetwork, NetworkChoice, NetworkFaults};
pub use rendezvous::{AllGatherRequest, Rendezvous};
pub use round::{FailedRounds, RankAndSize, RoundId, check_claim};
