//! Registered buffers, which a rank lends to its peers in other processes so that calls go direct.
//!
//! The lender lists an allocation behind its status block and rings its peers' bells. At its next
//! call each peer maps the allocation, and answers with the address at which it sees it. Nobody
//! waits: until all have answered, calls are staged.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::arena::status;
use crate::device::{Device, Handle, Lent, Residence};
use crate::launch::{Seat, Views};
use crate::{Address, Rank};

pub const MAX_LENDING_RANKS: u32 = 8;
/// The allocations that a rank lends at once, which bounds what its peers keep mapped.
const ENTRIES: usize = 64;
const KEY_WORDS: u64 = 8;

const BELL: u64 = status::BYTES;
/// An entry has the loan's number or 0, the lender's address, the key, and an answer for each rank:
/// the loan's number again and that rank's address.
const KEY: u64 = 16;
const ANSWERS: u64 = KEY + 8 * KEY_WORDS;
const ENTRY_BYTES: u64 = ANSWERS + 16 * MAX_LENDING_RANKS as u64;
/// A status block with its list.
pub(super) const BYTES: u64 = 2 * status::BYTES + ENTRY_BYTES * ENTRIES as u64;

struct Loan {
    number: u64,
    entry: usize,
    allocation: Lent,
    registrations: u32,
}

pub(super) struct Loans {
    device: Arc<dyn Device>,
    seat: Arc<Seat>,
    given: Vec<Loan>,
    last_number: u64,
    /// For a peer's entry, the loan's number and its mapping, unless that has failed.
    taken: FxHashMap<(Rank, usize), (u64, Option<Address>)>,
}

impl Loans {
    pub fn new(device: Arc<dyn Device>, seat: Arc<Seat>) -> Self {
        Self { device, seat, given: Vec::new(), last_number: 0, taken: FxHashMap::default() }
    }

    fn entry(&self, lender: Rank, entry: usize) -> Address {
        self.seat.peers[lender as usize].status + 2 * status::BYTES + ENTRY_BYTES * entry as u64
    }

    fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let rank = self.seat.rank;
        (0..self.seat.layout.ranks).filter(move |&peer| peer != rank)
    }

    fn publish(&self, entry: usize, number: u64) {
        self.device.store_word(self.entry(self.seat.rank, entry), number);
        let bells = self.peers().map(|peer| self.seat.peers[peer as usize].status + BELL);
        bells.for_each(|bell| self.device.store_word(bell, 1));
    }

    /// Whether the allocation is still there, and no other has taken its place.
    fn is_live(&self, Lent { handle, serial, .. }: &Lent) -> bool {
        self.device.serial_of(handle.address) == Some(*serial)
    }

    fn withdraw(&mut self, is_over: impl Fn(&Self, &Loan) -> bool) {
        while let Some(index) = self.given.iter().position(|loan| is_over(self, loan)) {
            let entry = self.given.swap_remove(index).entry;
            self.publish(entry, 0);
        }
    }

    fn holding(&self, address: Address, bytes: u64) -> Option<usize> {
        self.given.iter().position(|Loan { allocation, .. }| {
            let start = allocation.handle.address;
            start <= address && address - start + bytes <= allocation.bytes
        })
    }

    /// Lends the allocation that holds `address`, if it can be, and returns the loan's number.
    pub fn give(&mut self, address: Address) -> Option<u64> {
        self.withdraw(|own, loan| !own.is_live(&loan.allocation));
        if let Some(index) = self.holding(address, 1) {
            self.given[index].registrations += 1;
            return Some(self.given[index].number);
        }
        let entry =
            (0..ENTRIES).find(|&entry| self.given.iter().all(|loan| loan.entry != entry))?;
        let allocation = self.device.lend(address)?;
        let key = allocation.handle.key.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        let words = [allocation.handle.address].into_iter().chain(key.take(KEY_WORDS as usize));
        let places = (self.entry(self.seat.rank, entry) + 8..).step_by(8);
        words.zip(places).for_each(|(word, at)| self.device.store_word(at, word));
        self.last_number += 1;
        self.publish(entry, self.last_number);
        self.given.push(Loan { number: self.last_number, entry, allocation, registrations: 1 });
        Some(self.last_number)
    }

    pub fn has_given(&self, number: u64) -> bool {
        self.given.iter().any(|loan| loan.number == number)
    }

    /// Undoes one [`Self::give`]. The calls that use the allocation must have finished.
    pub fn take_back(&mut self, number: u64) {
        let loans = self.given.iter_mut().filter(|loan| loan.number == number);
        loans.for_each(|loan| loan.registrations -= 1);
        self.withdraw(|_, loan| loan.registrations == 0);
    }

    /// Maps what peers have lent since the last time, and unmaps what they have taken back.
    pub fn answer_peers(&mut self) {
        let bell = self.seat.own().status + BELL;
        if self.device.load_word(bell) == 0 {
            return;
        }
        self.device.store_word(bell, 0);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        let all = self.peers().flat_map(|peer| (0..ENTRIES).map(move |entry| (peer, entry)));
        let listed: FxHashMap<_, _> =
            all.map(|at| (at, self.device.load_word(self.entry(at.0, at.1)))).collect();
        let over = self.taken.extract_if(|at, (number, _)| listed[at] != *number);
        over.filter_map(|(_, taken)| taken.1).for_each(|mapped| self.device.close(mapped));
        for (at, number) in listed {
            if number != 0 && !self.taken.contains_key(&at) {
                self.taken.insert(at, (number, self.map(at, number)));
            }
        }
    }

    /// Returns the mapping, if there is one to undo.
    fn map(&self, (lender, entry): (Rank, usize), number: u64) -> Option<Address> {
        let (device, entry) = (&self.device, self.entry(lender, entry));
        let key =
            (0..KEY_WORDS).flat_map(|word| device.load_word(entry + KEY + 8 * word).to_ne_bytes());
        let handle = Handle {
            owner: self.seat.members.locations[lender as usize],
            residence: Residence::Device,
            address: device.load_word(entry + 8),
            key: key.collect(),
        };
        // The lender may have been rewriting the entry, and has then rung again.
        (device.load_word(entry) == number).then_some(())?;
        let (mapped, answer) =
            (device.import(&handle).ok()?, entry + ANSWERS + 16 * u64::from(self.seat.rank));
        device.store_word(answer + 8, mapped);
        device.store_word(answer, number);
        (handle.owner.process != device.info().location.process).then_some(mapped)
    }

    /// Where each rank sees a call's two buffers, given as addresses and sizes, if all do.
    pub fn views(&mut self, buffers: [(Address, u64); 2]) -> Option<Views> {
        (!self.given.is_empty()).then_some(())?;
        let mut views = vec![buffers.map(|buffer| buffer.0); self.seat.layout.ranks as usize];
        for (side, (address, bytes)) in buffers.into_iter().enumerate().filter(|each| each.1.1 > 0)
        {
            let Loan { number, entry, ref allocation, .. } =
                self.given[self.holding(address, bytes)?];
            if !self.is_live(allocation) {
                self.withdraw(|_, loan| loan.number == number);
                return None;
            }
            for peer in self.peers() {
                let answer = self.entry(self.seat.rank, entry) + ANSWERS + 16 * u64::from(peer);
                (self.device.load_word(answer) == number).then_some(())?;
                views[peer as usize][side] =
                    self.device.load_word(answer + 8) + (address - allocation.handle.address);
            }
        }
        Some(views.into())
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        self.taken
            .values()
            .filter_map(|taken| taken.1)
            .for_each(|mapped| self.device.close(mapped));
    }
}
