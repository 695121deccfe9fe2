//! Communicators: creating them, enqueuing their calls, and reporting their state.

mod args;
mod communicator;
mod context;
mod init;
mod init_args;
mod init_attempt;
mod management;
mod net_probe;
mod observe;
mod p2p;
mod parent;
mod plan_cache;
mod reservations;
mod split;
mod status;
mod suspension;

pub use args::{CollArgs, Overlap, P2pArgs};
pub use communicator::Communicator;
pub use context::{Context, ContextDesc};
pub use init::{CommInit, InitProgress, MAX_RANKS, check_rank};
pub use init_args::InitArgs;
pub use observe::{DeviceContexts, observe};
pub use status::{CommInfo, CommStatus};
pub use suspension::PoolChange;
