//! A rank's part in set-up: unique ids, and the messages for which it awaits the hub's answer.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::communicator::{Courier, Delivery, Meeting, Network, Parcel, Terminal};
use ringwright_engine::{Error, Rank, Result, require};

use super::endpoint::Endpoint;
use super::fabric;
use super::frame::Frame;
use super::network::Connected;
use super::switchboard::Switchboard;
use crate::machine;

/// As NCCL's.
pub const ID_BYTES: usize = 128;
/// Changes whenever frames, set-up messages, plans or the layout of an arena do.
const MAGIC: &[u8; 4] = b"RWv2";
/// How often the hub is asked who is absent.
const ASK_INTERVAL: Duration = Duration::from_millis(100);
/// A hub that is silent for this long is itself the absentee.
const SILENCE: Duration = Duration::from_secs(1);

/// An id whose hub is this process.
pub fn new_id() -> Result<[u8; ID_BYTES]> {
    let parts = [
        &MAGIC[..],
        &machine::random::<16>()?,
        &Switchboard::get()?.endpoint.to_bytes(),
        &[0; ID_BYTES],
    ]
    .concat();
    Ok(std::array::from_fn(|index| parts[index]))
}

/// The communicator's id for the engine, and the courier to its hub.
pub fn join(id: &[u8; ID_BYTES]) -> Result<(u128, Arc<dyn Courier>)> {
    require!(id.starts_with(MAGIC), "the unique id was not made by this release of Ringwright");
    Ok((u128::from_le_bytes(std::array::from_fn(|index| id[4 + index])), ToHub::at(&id[20..])?))
}

struct ToHub {
    board: &'static Switchboard,
    hub: u64,
}

impl ToHub {
    fn at(address: &[u8]) -> Result<Arc<dyn Courier>> {
        let (endpoint, board) = (Endpoint::from_bytes(address)?, Switchboard::get()?);
        Ok(Arc::new(Self { board, hub: board.introduce(endpoint) }))
    }
}

impl Courier for ToHub {
    fn address(&self) -> Vec<u8> {
        self.board.endpoint.to_bytes()
    }

    fn towards(&self, address: &[u8]) -> Result<Arc<dyn Courier>> {
        Self::at(address)
    }

    fn post(
        &self,
        meeting: Meeting,
        (rank, ranks): (Rank, u32),
        message: Vec<u8>,
    ) -> Box<dyn Parcel> {
        let (&Self { board, hub }, slot) = (self, Arc::new(Slot { rank, ..Slot::default() }));
        board.terminals.collect();
        board.desk.0.lock().entry(meeting).or_default().push(Arc::downgrade(&slot));
        board.send(hub, &Frame::Post { meeting, rank, ranks, message });
        Box::new(Posted { board, hub, meeting, slot })
    }

    fn desert(&self, id: u128, rank: Rank) {
        self.board.send(self.hub, &Frame::Desert { id, rank });
    }

    fn open_fabric(&self, position: usize, is_asked_for: bool) -> Result<Vec<u8>> {
        let is_wanted = is_asked_for || fabric::is_likely();
        if is_wanted {
            self.board.fabric.open(self.board, position, is_asked_for)
        } else {
            Ok(Vec::new())
        }
    }

    fn try_fabric(&self, peers: &[(&[u8], &[u8])]) -> Delivery {
        let board = self.board;
        let send = |&(address, name): &(&[u8], &[u8])| {
            require!(!name.is_empty(), "another rank has no NIC for libfabric");
            let peer = Endpoint::from_bytes(address)?;
            board.fabric.introduce(&board.endpoint, &peer, name)?;
            board.fabric.test(peer.process);
            Ok(peer.process)
        };
        let sent: Result<Vec<_>> = peers.iter().map(send).collect();
        Box::new(move || {
            sent.clone()?
                .into_iter()
                .try_fold(true, |all, peer| Ok(board.fabric.has_delivered(peer)? && all))
        })
    }

    fn connect(&self, terminal: Terminal) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(Connected::new(self.board, terminal)?))
    }
}

#[derive(Default)]
struct Slot {
    rank: Rank,
    answer: OnceLock<Result<Arc<Vec<Vec<u8>>>>>,
    absent: Mutex<Option<Rank>>,
    /// When the hub was first and last asked who is absent.
    asked: Mutex<Option<(Instant, Instant)>>,
}

/// The slots of this process's ranks at each meeting.
#[derive(Default)]
pub struct Desk(Mutex<HashMap<Meeting, Vec<Weak<Slot>>>>);

impl Desk {
    fn slots(&self, meeting: Meeting) -> Vec<Arc<Slot>> {
        self.0.lock().get(&meeting).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }

    pub fn answer(&self, meeting: Meeting, rank: Option<Rank>, messages: Result<Vec<Vec<u8>>>) {
        let (answer, slots) = (messages.map(Arc::new), self.slots(meeting));
        // Of two that claim one rank, the later is the one refused.
        let addressed = slots.iter().rev().filter(|slot| rank.is_none_or(|rank| rank == slot.rank));
        addressed
            .take(rank.map_or(usize::MAX, |_| 1))
            .for_each(|slot| _ = slot.answer.set(answer.clone()));
    }

    pub fn note_absent(&self, meeting: Meeting, rank: Rank) {
        self.slots(meeting).iter().for_each(|slot| *slot.absent.lock() = Some(rank));
    }
}

struct Posted {
    board: &'static Switchboard,
    hub: u64,
    meeting: Meeting,
    slot: Arc<Slot>,
}

impl Parcel for Posted {
    fn answer(&self) -> Result<Option<Arc<Vec<Vec<u8>>>>> {
        self.board.inlet(self.hub).iter().for_each(|inlet| inlet.attend(self.board));
        // Read first: a hub may answer and then exit.
        let end = self.board.end_of(self.hub);
        match (self.slot.answer.get(), end) {
            (None, Some(reason)) => Err(Error::Unavailable(format!(
                "the process at which the ranks meet is lost: {reason}"
            ))),
            (answer, _) => answer.cloned().transpose(),
        }
    }

    fn absentee(&self) -> Option<Rank> {
        let (now, mut asked) = (Instant::now(), self.slot.asked.lock());
        if asked.is_none_or(|(_, last)| now - last >= ASK_INTERVAL) {
            *asked = Some((asked.map_or(now, |(first, _)| first), now));
            self.board.send(self.hub, &Frame::WhoIsAbsent { meeting: self.meeting });
        }
        let is_silent = asked.is_some_and(|(first, _)| now - first >= SILENCE);
        self.slot
            .absent
            .lock()
            .or(is_silent.then_some(0))
            .filter(|_| self.slot.answer.get().is_none())
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        let mut desk = self.board.desk.0.lock();
        desk.entry(self.meeting)
            .and_modify(|slots| slots.retain(|slot| slot.as_ptr() != Arc::as_ptr(&self.slot)));
        desk.retain(|_, slots| !slots.is_empty());
        drop(desk);
        if self.slot.answer.get().is_none() {
            self.board
                .send(self.hub, &Frame::Withdraw { meeting: self.meeting, rank: self.slot.rank });
        }
    }
}
