//! One rank's end of a communicator's network: what it sends, and by which route.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ringwright_engine::bootstrap::EndpointConfig;
use ringwright_engine::protocol::{Cause, Failure, NetTransport};
use ringwright_types::{Address, Rank, Result};

use crate::endpoint::Endpoint;
use crate::frame::Frame;
use crate::local_ranks::{LocalRank, Route};
use crate::ofi::MAX_PAYLOAD;
use crate::service::{NetService, wait_until};

/// How long a rank that leaves waits for its last data to be sent.
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

pub struct Transport {
    service: &'static NetService,
    rank: Arc<LocalRank>,
    is_established: AtomicBool,
}

impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl Transport {
    pub fn new(service: &'static NetService, endpoint_config: EndpointConfig) -> Result<Self> {
        let connections = &service.connections;
        let introduce =
            |address: &Vec<u8>| Ok(connections.introduce(Endpoint::from_bytes(address)?));
        let processes =
            endpoint_config.comm_topology.addresses.iter().map(introduce).collect::<Result<_>>()?;
        let rank = Arc::new(LocalRank::new(endpoint_config, processes));
        service.ranks.add(rank.clone());
        for &process in rank.processes.iter().filter(|&&process| connections.is_dead(process)) {
            rank.on_death(process);
        }
        // The monitor and each member both connect, since either may die before it has done so.
        if rank.endpoint_config.rank == 0 {
            service.watch(rank.key(), &Frame::Ping);
        } else if service.has_lost_monitor(&rank) {
            service.replace_monitors();
        } else {
            service.send(rank.processes[0], &Frame::Ping);
        }
        Ok(Self { service, rank, is_established: false.into() })
    }

    fn route(&self, peer: Rank) -> Option<Route> {
        let connections = &self.service.connections;
        let endpoint_config = &self.rank.endpoint_config;
        let process = self.rank.processes[peer as usize];
        let Some(names) = &endpoint_config.ofi_addresses else {
            return connections.connect(process).map(Route::Tcp);
        };
        if connections.is_dead(process) {
            return None;
        }
        let introduced = Endpoint::from_bytes(endpoint_config.comm_topology.address_of(peer))
            .and_then(|endpoint| self.service.ofi.introduce(&endpoint, &names[peer as usize]));
        if let Err(error) = introduced {
            self.rank.on_network_error(peer, &error.to_string());
            self.broadcast_status();
            return None;
        }
        Some(Route::Ofi(process))
    }

    fn send(&self, peer: Rank, address: Address, bytes: &[u8], is_words: bool) {
        let put = |address| Frame::Put { key: self.rank.key(), rank: peer, address, is_words };
        match self.rank.routes[peer as usize].get_or_init(|| self.route(peer)) {
            Some(Route::Tcp(tx)) if is_words => tx.send(&put(address), bytes),
            Some(Route::Tcp(tx)) => tx.send_with_next(&put(address), bytes),
            Some(Route::Ofi(process)) => {
                let addresses = (address..).step_by(MAX_PAYLOAD);
                for (piece, address) in bytes.chunks(MAX_PAYLOAD).zip(addresses) {
                    self.service.ofi.send(*process, &put(address), piece);
                }
            }
            None => {}
        }
    }

    /// A process may end without running its exit handlers, as Python's child processes do.
    fn flush(&self) {
        let deadline = Instant::now() + FLUSH_DEADLINE;
        for route in self.rank.routes.iter().filter_map(|route| route.get()?.as_ref()) {
            wait_until(deadline, || match route {
                Route::Tcp(tx) => tx.is_flushed(),
                Route::Ofi(process) => self.service.ofi.has_delivered(*process) != Ok(false),
            });
        }
    }

    fn has_left_in_good_order(&self) -> bool {
        self.rank.status().is_some_and(|status| {
            let request = Failure::from_word(status.request);
            status.failure == 0 && request.is_some_and(|request| request.cause == Cause::Left)
        })
    }
}

impl NetTransport for Transport {
    fn name(&self) -> &'static str {
        if self.rank.endpoint_config.ofi_addresses.is_some() { "libfabric" } else { "TCP" }
    }

    fn put(&self, peer: Rank, address: Address, bytes: &[u8]) {
        self.send(peer, address, bytes, false);
    }

    fn put_words(&self, peer: Rank, address: Address, words: &[u64]) {
        self.send(peer, address, bytemuck::cast_slice(words), true);
    }

    fn progress(&self, peer: Rank) {
        if self.rank.endpoint_config.ofi_addresses.is_none() {
            self.service.connections.progress(self.rank.processes[peer as usize]);
        }
    }

    unsafe fn set_pool(&self, pool: Range<Address>) {
        self.rank.set_pool(pool);
    }

    fn revoke_access(&self) {
        self.rank.revoke_access();
    }

    fn broadcast_status(&self) {
        for (monitor, frame) in self.service.broadcast_status(&self.rank) {
            self.service.send(monitor, &frame);
        }
    }

    fn error(&self) -> Option<String> {
        self.rank.error.get().cloned()
    }

    fn establish(&self) {
        self.is_established.store(true, Ordering::Relaxed);
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        let service = self.service;
        let key = self.rank.key();
        let is_established = *self.is_established.get_mut();
        if self.has_left_in_good_order() {
            self.flush();
        }
        service.ranks.remove(&self.rank, is_established);
        service.ranks.orphan(|rank| rank.key() == key && service.has_lost_monitor(rank));
        let monitor = *self.rank.monitor.lock();
        service.send(monitor, &Frame::Gone { key, rank: self.rank.endpoint_config.rank });
        if !is_established && service.ranks.processes_of(key).is_none() {
            service.resign(key);
        }
        service.ranks.collect();
    }
}
