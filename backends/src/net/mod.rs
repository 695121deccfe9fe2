//! Traffic between processes: set-up messages, news of ranks, and the data of ranks that share no memory.
//!
//! A process listens once, and opens a one-way TCP connection to another when it first has something to
//! say. Set-up goes through one hub, so it takes a connection to that alone. A connection lasts as
//! long as its process, and so its end is news of a death.

mod courier;
mod endpoint;
mod fabric;
mod frame;
mod handshake;
mod hub;
mod inlet;
mod link;
mod network;
mod process;
mod switchboard;

pub use courier::{ID_BYTES, join, new_id};
pub use handshake::{fetch_id, offer_id};
pub use switchboard::{collect, drain};
