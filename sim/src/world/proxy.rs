//! The simulated proxy, which turns an executor's commands into events at its remote peers.

use ringwright_engine::plan::{PUT_DONE, Plan};
use ringwright_engine::protocol::DevComm;
use ringwright_engine::protocol::layout::{self, NET_FAILURE, NET_QUIESCED};
use ringwright_engine::protocol::proxy::{Command, Put, Route, Signal};
use ringwright_types::{Rank, Result};

use super::World;
use super::events::Event;
use crate::Time;
use crate::timing::{Pricing, Wire};

impl World {
    pub(super) fn push_command(
        &mut self,
        comm: &DevComm,
        plan: &Plan,
        wire: Wire,
        command: Command,
    ) {
        let pricing = Pricing { network: &self.network, comm, wire };
        match command {
            Command::Handshake(route, words) => {
                let latency =
                    pricing.latency(comm.rank, route.peer) + pricing.handshake_delay(plan);
                let offset = comm.layout.net_handshake(route.peer_row, comm.rank, route.sequence);
                let address = comm.peers[route.peer as usize].net_buffer + offset;
                let words = words.map(|word| layout::handshake_tag(route.sequence) | word);
                let event = Event::Arrive { address, words, count: words.len() as u8 };
                self.events.schedule(self.now + latency, event);
            }
            Command::Signal(route, signal) => {
                let latency = pricing.latency(comm.rank, route.peer);
                self.signal_peer(comm, route, signal, latency);
            }
            Command::Put(route, put) => {
                let [arrival, done] = pricing.put_latencies(plan, route.peer, put.bytes.into());
                if self.options.moves_bytes {
                    let moved = self.move_put(comm, route.peer, put);
                    self.note(moved);
                }
                if let Some(signal) = put.signal {
                    self.signal_peer(comm, route, signal, arrival);
                }
                let offset = comm.layout.net_semaphore(route.own_row, route.peer, PUT_DONE);
                let address = comm.own().net_buffer + offset;
                let word = layout::semaphore_word(route.sequence, put.number);
                self.events.schedule(self.now + done, Event::Signal { address, word });
            }
            Command::Revoke { failure } => self.revoke(comm, failure),
        }
    }

    /// The first rank to fail tells all others, so those need not.
    fn revoke(&mut self, comm: &DevComm, failure: u64) {
        let own = comm.own().net_buffer;
        self.store(own + NET_QUIESCED, 1);
        if self.memory.word(own + NET_FAILURE) == 0 {
            for peer in comm.peers.iter() {
                self.store(peer.net_buffer + NET_FAILURE, failure);
            }
        }
    }

    fn signal_peer(&mut self, comm: &DevComm, route: Route, signal: Signal, latency: Time) {
        let offset = comm.layout.net_semaphore(route.peer_row, comm.rank, signal.semaphore);
        let address = comm.peers[route.peer as usize].net_buffer + offset;
        let word = layout::semaphore_word(route.sequence, signal.count);
        self.events.schedule(self.now + latency, Event::Signal { address, word });
    }

    fn move_put(&mut self, comm: &DevComm, peer: Rank, put: Put) -> Result<()> {
        let has_failed = self.memory.word(comm.peers[peer as usize].net_buffer + NET_QUIESCED) != 0;
        if has_failed || put.bytes == 0 {
            return Ok(());
        }
        let pools = comm.pools.read();
        let bytes =
            self.memory.bytes(comm.net_address(&pools, comm.rank, put.source), put.bytes.into())?;
        self.memory.write(comm.net_address(&pools, peer, put.destination), &bytes)
    }
}
