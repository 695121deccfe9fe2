//! One rank of one communicator, as its proxy serves it: its FIFO, its memory and its signal pads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_engine::plan::PUT_DONE;
use ringwright_engine::protocol::CommLayout;
use ringwright_engine::protocol::layout::{self, NET_FIFO, NET_FIFO_TAIL, NET_QUIESCED};
use ringwright_engine::protocol::proxy::{
    COMMAND_WORDS, Command, FIFO_ENTRIES, FIFO_ENTRY_BYTES, LAP_BIT, NetOffset, Region,
};
use ringwright_os::raw;
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::memory::{Memory, Span};
use super::record::{EndpointId, Record};
use crate::local_ranks::LocalRank;

pub type Endpoints = FxHashMap<EndpointId, ProxyEndpoint>;

pub struct ProxyEndpoint {
    pub rank: Arc<LocalRank>,
    pub regions: FxHashMap<Region, Arc<Memory>>,
    /// How many commands have been taken from the FIFO.
    tail: u64,
    /// The transfers that may still read or write its memory.
    transfers: u32,
    is_revoked: bool,
}

impl ProxyEndpoint {
    pub fn new(rank: Arc<LocalRank>) -> Self {
        Self { rank, regions: FxHashMap::default(), tail: 0, transfers: 0, is_revoked: false }
    }

    fn layout(&self) -> &CommLayout {
        &self.rank.endpoint_config.layout
    }

    /// `offset` is one that the layout has given.
    fn word(&self, offset: u64) -> &AtomicU64 {
        let config = &self.rank.endpoint_config;
        // SAFETY: the rank keeps its net buffer alive, and all accesses to its words are atomic.
        unsafe { raw::word(config.peers[config.rank as usize].net_buffer + offset) }
    }

    /// Takes the next command that a kernel has pushed.
    pub fn pop_command(&mut self) -> Option<Command> {
        let entry = NET_FIFO + self.tail % FIFO_ENTRIES * FIFO_ENTRY_BYTES;
        let lap = if (self.tail / FIFO_ENTRIES).is_multiple_of(2) { LAP_BIT } else { 0 };
        let mut words = [0; COMMAND_WORDS];
        for (word, offset) in words.iter_mut().zip((entry..).step_by(8)) {
            *word = self.word(offset).load(Ordering::Acquire) ^ lap;
            if *word & LAP_BIT != 0 {
                return None;
            }
        }
        self.tail += 1;
        self.word(NET_FIFO_TAIL).store(self.tail, Ordering::Release);
        Command::decode(words)
    }

    pub fn span(&self, offset: NetOffset, bytes: u64) -> Option<Span> {
        self.regions.get(&offset.region())?.span(offset.offset(), bytes)
    }

    /// Whether a record may take effect here. Nothing that a peer sends is trusted to be in bounds.
    pub fn accepts(&self, record: &Record) -> bool {
        !self.is_revoked
            && self.rank.is_remote(record.sender)
            && u32::from(record.row) < self.layout().rows()
            && record.semaphore < PUT_DONE
    }

    pub fn store_handshake(&self, record: &Record) {
        let start = self.layout().net_handshake(record.row.into(), record.sender, record.sequence);
        for (word, offset) in record.words.into_iter().zip((start..).step_by(8)) {
            self.word(offset)
                .store(layout::handshake_tag(record.sequence) | word, Ordering::Release);
        }
    }

    /// Signals the record's semaphore, if it has one.
    pub fn signal(&self, record: &Record) {
        if record.count != 0 {
            let word = layout::semaphore_word(record.sequence, record.count);
            self.store_semaphore(record.row.into(), record.sender, record.semaphore, word);
        }
    }

    pub fn store_semaphore(&self, row: u32, peer: Rank, semaphore: u8, word: u64) {
        self.word(self.layout().net_semaphore(row, peer, semaphore)).store(word, Ordering::Release);
    }

    pub fn begin_transfer(&mut self) {
        self.transfers += 1;
    }

    pub fn end_transfer(&mut self) {
        self.transfers -= 1;
        self.publish_quiescence();
    }

    /// Returns whether this is the first time.
    pub fn revoke(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.is_revoked, true);
        self.publish_quiescence();
        is_first
    }

    fn publish_quiescence(&self) {
        if self.is_revoked && self.transfers == 0 {
            self.word(NET_QUIESCED).store(1, Ordering::Release);
        }
    }
}
