//! A communicator's ranks in this process: what they send, and what is written into their memory.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use ringwright_engine::arena::status;
use ringwright_engine::communicator::{Network, Terminal};
use ringwright_engine::lane::{Cause, Failure};
use ringwright_engine::{Address, Rank, Result};

use super::endpoint::Endpoint;
use super::fabric::MAX_PAYLOAD;
use super::frame::{Frame, Key, News};
use super::link::Link;
use super::switchboard::Switchboard;
use crate::host;

/// With the hub dead, nobody says when all ranks have gone. By this time their kernels have ended.
const ORPHAN_WAIT: Duration = Duration::from_secs(10);

struct Entry {
    terminal: Terminal,
    /// Each rank's process.
    processes: Vec<u64>,
    is_open: RwLock<bool>,
}

/// Entries are dropped only in [`Self::collect`] or by their owner, never by a receiving thread.
#[derive(Default)]
pub struct Terminals {
    live: RwLock<HashMap<(Key, Rank), Arc<Entry>>>,
    /// Those that peers may still write to, and when they can be dropped.
    retired: Mutex<Vec<(Arc<Entry>, Option<Instant>)>>,
}

impl Entry {
    fn key(&self) -> Key {
        (self.terminal.id, self.terminal.attempt)
    }

    /// 0 for the arena.
    fn region_of(&self, range: &Range<Address>) -> Option<usize> {
        self.terminal
            .writable
            .iter()
            .position(|region| region.start <= range.start && range.end <= region.end)
    }

    /// Lanes that wait for the rank look at this word.
    fn note(&self, News { rank, request: word, signatures }: News) {
        let Some(peer) = self.terminal.peers.get(rank as usize) else { return };
        let (device, request) = (&self.terminal.device, peer.status + status::REQUEST);
        let details = signatures.into_iter().zip((peer.status + status::SIGNATURES..).step_by(8));
        details.filter(|_| signatures != [0; 4]).for_each(|(word, at)| device.store_word(at, word));
        let is_death = Failure::from_word(word).is_some_and(|failure| failure.cause == Cause::Died);
        let earlier = Failure::from_word(device.load_word(request));
        // A rank that fails and then dies will never finish its lanes.
        if earlier.is_none_or(|earlier| is_death && earlier.cause != Cause::Left) {
            device.store_word(request, word);
        }
    }

    fn mourn(&self, process: u64) {
        for (rank, _) in (0..).zip(&self.processes).filter(|each| *each.1 == process) {
            let request = Failure { cause: Cause::Died, culprit: rank, reporter: rank }.word();
            self.note(News { rank, request, signatures: [0; 4] });
        }
    }
}

impl Terminals {
    /// Returns a frame that is not for a rank.
    pub fn take(&self, frame: Frame, payload: &[u8]) -> Option<Frame> {
        match frame {
            Frame::Put { key, rank, address, is_words } => {
                self.put((key, rank), address, payload, is_words)
            }
            Frame::News { key, news } => self.hear(key, news),
            other => return Some(other),
        }
        None
    }

    fn put(&self, to: (Key, Rank), address: Address, bytes: &[u8], is_words: bool) {
        let range = address..address.saturating_add(bytes.len() as u64);
        if !is_words {
            self.fill(to, range, |place| place.copy_from_slice(bytes));
        } else if let Some(entry) = self.live.read().get(&to)
            && entry.region_of(&range) == Some(0)
            && address.is_multiple_of(8)
        {
            let words: Vec<_> =
                bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
            host::write_words(address, &words);
        }
    }

    /// Lends `write` a range of a rank's memory, if that takes data from peers.
    pub fn fill<T>(
        &self,
        to: (Key, Rank),
        range: Range<Address>,
        write: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        let live = self.live.read();
        let entry = live.get(&to).filter(|entry| entry.region_of(&range).is_some())?;
        let is_open = entry.is_open.read();
        is_open.then(|| host::with_bytes_mut(range.start, range.end - range.start, write))
    }

    fn hear(&self, key: Key, news: News) {
        self.live
            .read()
            .values()
            .filter(|entry| entry.key() == key)
            .for_each(|entry| entry.note(news));
    }

    pub fn mourn(&self, process: u64) {
        self.live.read().values().for_each(|entry| entry.mourn(process));
        self.set_due(|entry| entry.processes[0] == process, ORPHAN_WAIT);
    }

    pub fn release(&self, key: Key) {
        self.set_due(|entry| entry.key() == key, Duration::ZERO);
    }

    fn set_due(&self, applies: impl Fn(&Entry) -> bool, after: Duration) {
        let mut retired = self.retired.lock();
        retired
            .iter_mut()
            .filter(|each| applies(&each.0))
            .for_each(|each| _ = each.1.get_or_insert(Instant::now() + after));
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.lock().is_empty()
    }

    pub fn collect(&self) {
        let is_due =
            |each: &mut (_, Option<Instant>)| each.1.is_some_and(|due| due <= Instant::now());
        let due: Vec<_> = self.retired.lock().extract_if(.., is_due).collect();
        drop(due);
    }
}

enum Route {
    Tcp(Arc<Link>),
    /// To this process.
    Fabric(u64),
}

pub struct Connected {
    board: &'static Switchboard,
    entry: Arc<Entry>,
    /// To each rank that has been written to.
    routes: Vec<OnceLock<Option<Route>>>,
    is_established: AtomicBool,
}

impl std::fmt::Debug for Connected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl Connected {
    pub fn new(board: &'static Switchboard, terminal: Terminal) -> Result<Self> {
        let introduce = |address: &Vec<u8>| Ok(board.introduce(Endpoint::from_bytes(address)?));
        let processes =
            terminal.members.addresses.iter().map(introduce).collect::<Result<Vec<_>>>()?;
        let (routes, rank) = (processes.iter().map(|_| OnceLock::new()).collect(), terminal.rank);
        let entry = Arc::new(Entry { terminal, processes, is_open: true.into() });
        board.terminals.live.write().insert((entry.key(), rank), entry.clone());
        entry
            .processes
            .iter()
            .filter(|&&process| board.end_of(process).is_some())
            .for_each(|&process| entry.mourn(process));
        // The hub and each member then have a connection whose end the other sees.
        match rank {
            0 => board.with_hub(|hub| hub.enrol(entry.key(), entry.processes.clone())),
            _ => board.send(entry.processes[0], &Frame::Present),
        }
        Ok(Self { board, entry, routes, is_established: false.into() })
    }

    fn route(&self, rank: Rank) -> Option<Route> {
        let (board, terminal, process) =
            (self.board, &self.entry.terminal, self.entry.processes[rank as usize]);
        let Some(names) = &terminal.fabric else { return board.link(process).map(Route::Tcp) };
        let peer = Endpoint::from_bytes(terminal.members.address_of(rank))
            .ok()
            .filter(|_| board.end_of(process).is_none())?;
        board
            .fabric
            .introduce(&board.endpoint, &peer, &names[rank as usize])
            .ok()
            .map(|()| Route::Fabric(process))
    }

    fn send(&self, rank: Rank, address: Address, bytes: &[u8], is_words: bool) {
        let put = |address| Frame::Put { key: self.entry.key(), rank, address, is_words };
        match self.routes[rank as usize].get_or_init(|| self.route(rank)) {
            Some(Route::Tcp(link)) if is_words => link.send(&put(address), bytes),
            Some(Route::Tcp(link)) => link.send_with_next(&put(address), bytes),
            Some(Route::Fabric(process)) => {
                let pieces = bytes.chunks(MAX_PAYLOAD).zip((address..).step_by(MAX_PAYLOAD));
                pieces.for_each(|(piece, address)| {
                    self.board.fabric.send(*process, &put(address), piece)
                });
            }
            None => {}
        }
    }
}

impl Network for Connected {
    fn name(&self) -> &'static str {
        if self.entry.terminal.fabric.is_some() { "libfabric" } else { "TCP" }
    }

    fn put(&self, peer: Rank, address: Address, bytes: &[u8]) {
        self.send(peer, address, bytes, false);
    }

    fn put_words(&self, peer: Rank, address: Address, words: &[u64]) {
        self.send(peer, address, bytemuck::cast_slice(words), true);
    }

    fn attend(&self, peer: Rank) {
        let inlet = self
            .entry
            .terminal
            .fabric
            .is_none()
            .then(|| self.board.inlet(self.entry.processes[peer as usize]));
        inlet.flatten().iter().for_each(|inlet| inlet.attend(self.board));
    }

    fn shut_out(&self) {
        *self.entry.is_open.write() = false;
    }

    /// Straight to those that have a connection from here, so that it follows the data.
    fn announce(&self, declared: Failure) {
        let (key, &Terminal { rank, ref device, ref peers, .. }) =
            (self.entry.key(), &self.entry.terminal);
        let signatures = [0, 8, 16, 24]
            .map(|at| device.load_word(peers[rank as usize].status + status::SIGNATURES + at));
        let news = News { rank, request: declared.word(), signatures };
        let (frame, mut told) = (Frame::News { key, news }, HashSet::new());
        for route in self.routes.iter().filter_map(OnceLock::get) {
            if let Some(Route::Fabric(process)) = *route
                && told.insert(process)
            {
                self.board.fabric.send(process, &frame, &[]);
            }
        }
        let linked = self
            .entry
            .processes
            .iter()
            .filter(|&&process| self.board.has_link(process) && told.insert(process));
        linked.for_each(|&process| self.board.send(process, &frame));
        let told = told.into_iter().collect();
        self.board.send(self.entry.processes[0], &Frame::Announce { key, news, told });
    }

    fn establish(&self) {
        self.is_established.store(true, Ordering::Relaxed);
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let (board, key, rank, hub) =
            (self.board, self.entry.key(), self.entry.terminal.rank, self.entry.processes[0]);
        board.terminals.live.write().remove(&(key, rank));
        if *self.is_established.get_mut() {
            board.terminals.retired.lock().push((self.entry.clone(), None));
            if board.end_of(hub).is_some() {
                board.terminals.mourn(hub);
            }
        } else if rank == 0 {
            board.hub.lock().strike_off(key);
        }
        board.send(hub, &Frame::Gone { key, rank });
        board.terminals.collect();
    }
}
