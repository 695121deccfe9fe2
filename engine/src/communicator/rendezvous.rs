//! Where ranks exchange set-up messages: in this process's memory, or through a courier.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::courier::{Courier, Parcel};
use crate::{Error, Rank, Result, require};

type Message = Box<dyn Any + Send>;
type Summary = Arc<OnceLock<Arc<dyn Any + Send + Sync>>>;

/// One all-gather: a communicator's id and a round number.
pub type Meeting = (u128, u64);

struct Pending {
    messages: Vec<Option<Message>>,
    missing: u32,
    /// All ranks below this one have arrived.
    first_missing: usize,
    summary: Summary,
}

#[derive(Default)]
pub struct Rendezvous {
    pending: Mutex<FxHashMap<Meeting, Pending>>,
    completed: AtomicU64,
    pub(super) courier: Option<Arc<dyn Courier>>,
}

/// Decodes all ranks' messages and summarises them.
type Opener<S> = Box<dyn Fn(&[Vec<u8>]) -> Result<S> + Send + Sync>;

/// A rank's place at a meeting. Dropping it before the meeting is complete withdraws the rank.
pub struct Ticket<S> {
    rendezvous: Arc<Rendezvous>,
    meeting: Meeting,
    rank: Rank,
    summary: Summary,
    posted: Option<(Box<dyn Parcel>, Opener<S>)>,
}

fn garbled(error: postcard::Error) -> Error {
    Error::Invalid(format!(
        "a rank's set-up message makes no sense ({error}); are all ranks on one release?"
    ))
}

impl Rendezvous {
    pub fn through(courier: Arc<dyn Courier>) -> Arc<Self> {
        Arc::new(Self { courier: Some(courier), ..Self::default() })
    }

    /// Where ranks meet when the process at `address` is their hub.
    pub(super) fn towards(self: &Arc<Self>, address: &[u8]) -> Result<Arc<Self>> {
        self.courier
            .as_ref()
            .map_or(Ok(self.clone()), |courier| courier.towards(address).map(Self::through))
    }

    /// Adds a rank's message. The last rank to arrive summarises all of them, once for everyone.
    pub fn post<M: Any + Send + Serialize + DeserializeOwned, S: Any + Send + Sync>(
        self: &Arc<Self>,
        meeting: Meeting,
        (rank, ranks): (Rank, u32),
        message: M,
        summarise: impl Fn(Vec<M>) -> S + Send + Sync + 'static,
    ) -> Result<Ticket<S>> {
        if let Some(courier) = &self.courier {
            let parcel = courier.post(
                meeting,
                (rank, ranks),
                postcard::to_allocvec(&message).map_err(garbled)?,
            );
            let open = move |all: &[Vec<u8>]| {
                require!(
                    all.len() == ranks as usize,
                    "{} ranks have answered, not {ranks}",
                    all.len()
                );
                let messages = all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(garbled));
                messages.collect::<Result<_>>().map(&summarise)
            };
            let (rendezvous, summary) = (self.clone(), Summary::default());
            return Ok(Ticket {
                rendezvous,
                meeting,
                rank,
                summary,
                posted: Some((parcel, Box::new(open))),
            });
        }
        let mut all = self.pending.lock();
        let pending = all.entry(meeting).or_insert_with(|| Pending {
            messages: (0..ranks).map(|_| None).collect(),
            missing: ranks,
            first_missing: 0,
            summary: Summary::default(),
        });
        let expected = pending.messages.len();
        require!(
            expected == ranks as usize,
            "rank {rank} expects {ranks} ranks, another rank {expected}"
        );
        require!(
            pending.messages[rank as usize].is_none(),
            "two members both claim to be rank {rank}"
        );
        pending.messages[rank as usize] = Some(Box::new(message));
        pending.missing -= 1;
        let summary = pending.summary.clone();
        if pending.missing == 0 {
            let messages =
                all.remove(&meeting).into_iter().flat_map(|done| done.messages).flatten();
            drop(all);
            let of_one_kind = "a meeting's number fixes the type of its messages";
            let messages =
                messages.map(|message| *message.downcast().expect(of_one_kind)).collect();
            summary.get_or_init(|| Arc::new(summarise(messages)));
            self.completed.fetch_add(1, Ordering::Relaxed);
        }
        Ok(Ticket { rendezvous: self.clone(), meeting, rank, summary, posted: None })
    }

    /// How many meetings are complete. Polling again is useless until this changes.
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }
}

impl<S: Any + Send + Sync> Ticket<S> {
    pub fn summary(&self) -> Result<Option<Arc<S>>> {
        if let Some((parcel, open)) = self.posted.as_ref().filter(|_| self.summary.get().is_none())
            && let Some(all) = parcel.answer()?
        {
            let _ = self.summary.set(Arc::new(open(&all)?));
        }
        Ok(self.summary.get().and_then(|summary| summary.clone().downcast().ok()))
    }

    /// The first rank that has not arrived.
    pub fn absentee(&self) -> Option<Rank> {
        if let Some((parcel, _)) = &self.posted {
            return parcel.absentee();
        }
        let mut all = self.rendezvous.pending.lock();
        let Pending { messages, first_missing, .. } = all.get_mut(&self.meeting)?;
        *first_missing += messages[*first_missing..].iter().position(Option::is_none)?;
        Some(*first_missing as Rank)
    }
}

impl<S> Drop for Ticket<S> {
    fn drop(&mut self) {
        if self.summary.get().is_some() {
            return;
        }
        let mut all = self.rendezvous.pending.lock();
        let Some(pending) = all.get_mut(&self.meeting) else { return };
        if Arc::ptr_eq(&pending.summary, &self.summary) {
            pending.messages[self.rank as usize] = None;
            pending.missing += 1;
            pending.first_missing = pending.first_missing.min(self.rank as usize);
            if pending.missing as usize == pending.messages.len() {
                all.remove(&self.meeting);
            }
        }
    }
}
