//! An op's dealings with remote peers: its data goes to a send slot, and the proxy takes it on.

use ringwright_types::{Address, Rank};

use super::{ChannelExecutor, PeerConn, SyncMemory};
use crate::plan::{BufferKind, BufferRef, PUT_DONE, Semaphore};
use crate::protocol::layout::{INBOX_HEADER_BYTES, PadSet};
use crate::protocol::proxy::{Command, NetOffset, Put, Route, Signal};

/// A channel's puts that may not have left their send slots.
#[derive(Default)]
pub(super) struct Puts {
    /// How many of the channel's ops have had any.
    ops: u32,
    /// The `PUT_DONE` semaphores of those that nobody has waited for, oldest first.
    unfinished: Vec<Semaphore>,
    /// Those of the current op, without their signals.
    current: Vec<(Rank, Put)>,
}

impl Puts {
    pub fn reset(&mut self) {
        self.ops = 0;
        self.unfinished.clear();
        self.current.clear();
    }

    pub fn await_all(&mut self, waits: &mut Vec<Semaphore>) {
        waits.append(&mut self.unfinished);
    }

    /// Has an op wait until the send slot of the op `depth` earlier is free.
    fn await_slot(&mut self, depth: u32, waits: &mut Vec<Semaphore>) {
        let earlier = self.unfinished.partition_point(|done| done.count + depth <= self.ops);
        waits.extend(self.unfinished.drain(..earlier));
    }
}

impl ChannelExecutor {
    /// Finds the addresses of the current op's operands, and the puts that follow it.
    pub(super) fn resolve_addresses(&mut self) {
        let mut addresses = std::mem::take(&mut self.addresses);
        let mut puts = std::mem::take(&mut self.puts);
        addresses.clear();
        addresses.resize(self.actions.buffers.len(), 0);
        puts.current.clear();
        let number = puts.ops + 1;
        for (position, each) in self.actions.reduce_copies.iter().enumerate() {
            for index in each.sources.clone().chain(each.destinations.clone()) {
                let buffer = &self.actions.buffers[index];
                if !self.dev_comm.is_remote(buffer.rank) {
                    addresses[index] = self.address(buffer);
                    continue;
                }
                let (source, destination) = self.put_offsets(buffer, number, position as u64);
                addresses[index] = self.own_net_address(source);
                let bytes = each.bytes as u32;
                match puts.current.last_mut() {
                    // The parts of a joined message are adjacent, and go in one put.
                    Some((peer, put)) if *peer == buffer.rank => {
                        put.bytes = (source.0 - put.source.0) as u32 + bytes
                    }
                    _ => puts.current.push((
                        buffer.rank,
                        Put { source, destination, bytes, number, signal: None },
                    )),
                }
            }
        }
        if !puts.current.is_empty() {
            puts.ops = number;
            let depth = self.plan().send_slots.map_or(1, |slots| slots.depth);
            puts.await_slot(depth as u32, &mut self.actions.waits);
        }
        self.addresses = addresses;
        self.puts = puts;
    }

    /// The source and the destination of a put, which is of this position in its op.
    fn put_offsets(
        &self,
        buffer: &BufferRef,
        number: u32,
        position: u64,
    ) -> (NetOffset, NetOffset) {
        let layout = &self.dev_comm.layout;
        let rank = self.dev_comm.rank;
        let conn = self.conn(buffer.rank);
        if buffer.kind == BufferKind::Scratch {
            let plan = self.plan();
            let slots = plan.send_slots.expect("a staged plan has send slots if a peer is remote");
            let slot = u64::from(number) % slots.depth;
            let offset =
                slots.offset + slot * slots.slot_bytes + position * plan.chunking.chunk_bytes;
            let source = self.network_scratch(self.scratch_word()).plus(offset);
            return (source, self.network_scratch(conn.addresses[0]).plus(buffer.offset));
        }
        let (source, destination) = if self.pad_set() == PadSet::Send {
            let entry = layout.net_inbox_entry(rank, conn.sequence);
            (layout.net_outbox(conn.rank), entry + INBOX_HEADER_BYTES)
        } else {
            let source = layout.net_ll_outbox(self.channel, rank, conn.rank);
            (source, layout.net_ll_buffer(self.channel, rank, conn.rank, conn.sequence))
        };
        (NetOffset::in_net_buffer(source), NetOffset::in_net_buffer(destination))
    }

    pub(super) fn own_net_address(&self, offset: NetOffset) -> Address {
        self.dev_comm.net_address(&self.pools, self.dev_comm.rank, offset)
    }

    pub(super) fn route(&self, conn: &PeerConn) -> Route {
        Route {
            peer: conn.rank,
            own_row: self.own_row(),
            peer_row: self.peer_row(),
            sequence: conn.sequence,
        }
    }

    /// Pushes the current op's puts and its signals for remote peers.
    pub(super) fn push_commands(&mut self, memory: &mut impl SyncMemory) {
        let mut puts = std::mem::take(&mut self.puts);
        for &Semaphore { peer, index, count } in &self.actions.signals {
            let conn = self.conn(peer);
            if !conn.is_remote {
                continue;
            }
            let signal = Signal { semaphore: index, count };
            let is_data_ready = Semaphore::is_data_ready(index);
            match puts.current.iter_mut().find(|(to, _)| *to == peer && is_data_ready) {
                Some((_, put)) => put.signal = Some(signal),
                None => memory.push(Command::Signal(self.route(conn), signal)),
            }
        }
        for (peer, put) in puts.current.drain(..) {
            memory.push(Command::Put(self.route(self.conn(peer)), put));
            puts.unfinished.push(Semaphore { peer, index: PUT_DONE, count: put.number });
        }
        self.puts = puts;
    }
}
