//! Where ranks exchange set-up messages: in this process's memory, or through a courier.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::courier::{Courier, Parcel};
use crate::{Error, Rank, Result, require};

type Message = Box<dyn Any + Send>;
type Summary = Arc<OnceLock<Result<Arc<dyn Any + Send + Sync>>>>;

/// One all-gather: a communicator's id and a round number.
pub type Meeting = (u128, u64);

/// The latest rounds that have failed, so that a rank which comes late gets the same error.
#[derive(Default)]
pub struct FailedRounds(VecDeque<(Meeting, Error)>);

impl FailedRounds {
    const CAPACITY: usize = 1024;

    /// Only a round's first error is kept.
    pub fn insert(&mut self, meeting: Meeting, error: Error) {
        if self.get(meeting).is_none() {
            self.0.truncate(Self::CAPACITY - 1);
            self.0.push_front((meeting, error));
        }
    }

    pub fn get(&self, meeting: Meeting) -> Option<&Error> {
        self.0.iter().find(|(failed, _)| *failed == meeting).map(|(_, error)| error)
    }

    /// Forgets every round of a communicator.
    pub fn remove(&mut self, id: u128) {
        self.0.retain(|((failed, _), _)| *failed != id);
    }
}

/// Checks a rank's claim against the round that earlier ranks have opened.
pub fn check_claim(rank: Rank, ranks: u32, expected: usize, is_taken: bool) -> Result<()> {
    require!(
        expected == ranks as usize,
        "rank {rank} expects {ranks} ranks, another rank {expected}"
    );
    require!(!is_taken, "two members both claim to be rank {rank}");
    Ok(())
}

struct Pending {
    messages: Vec<Option<Message>>,
    missing: u32,
    /// All ranks below this one have arrived.
    first_missing: usize,
    summary: Summary,
}

#[derive(Default)]
struct Rounds {
    pending: FxHashMap<Meeting, Pending>,
    failed: FailedRounds,
}

#[derive(Default)]
pub struct Rendezvous {
    rounds: Mutex<Rounds>,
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

    /// Where ranks meet when their first rank, whose process is at `address`, is the hub.
    pub(super) fn towards(self: &Arc<Self>, address: &[u8]) -> Result<Arc<Self>> {
        match &self.courier {
            Some(courier) => courier.towards(address).map(Self::through),
            None => Ok(self.clone()),
        }
    }

    /// Says that this process will join a new communicator as `rank`. From when this returns, the
    /// other ranks' set-ups fail if the process dies.
    pub fn reserve(&self, id: u128, rank: Rank, ranks: u32) {
        if let Some(courier) = &self.courier {
            courier.reserve(id, rank, ranks);
        }
    }

    /// Adds a rank's message. The last rank to arrive summarises all of them, once for everyone.
    pub fn post<M: Any + Send + Serialize + DeserializeOwned, S: Any + Send + Sync>(
        self: &Arc<Self>,
        meeting: Meeting,
        (rank, ranks): (Rank, u32),
        message: M,
        summarise: impl Fn(Vec<M>) -> S + Send + Sync + 'static,
    ) -> Result<Ticket<S>> {
        let ticket =
            |summary, posted| Ticket { rendezvous: self.clone(), meeting, rank, summary, posted };
        let Some(courier) = &self.courier else {
            let summary = self.post_in_process(meeting, rank, ranks, message, summarise)?;
            return Ok(ticket(summary, None));
        };
        let bytes = postcard::to_allocvec(&message).map_err(garbled)?;
        let parcel = courier.post(meeting, (rank, ranks), bytes);
        let open = move |all: &[Vec<u8>]| {
            require!(all.len() == ranks as usize, "{} ranks have answered, not {ranks}", all.len());
            let messages = all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(garbled));
            messages.collect::<Result<_>>().map(&summarise)
        };
        Ok(ticket(Summary::default(), Some((parcel, Box::new(open)))))
    }

    fn post_in_process<M: Any + Send, S: Any + Send + Sync>(
        &self,
        meeting: Meeting,
        rank: Rank,
        ranks: u32,
        message: M,
        summarise: impl Fn(Vec<M>) -> S,
    ) -> Result<Summary> {
        let mut rounds = self.rounds.lock();
        if let Some(error) = rounds.failed.get(meeting) {
            return Err(error.clone());
        }
        let pending = rounds.pending.entry(meeting).or_insert_with(|| Pending {
            messages: (0..ranks).map(|_| None).collect(),
            missing: ranks,
            first_missing: 0,
            summary: Summary::default(),
        });
        let is_taken = matches!(pending.messages.get(rank as usize), Some(Some(_)));
        if let Err(error) = check_claim(rank, ranks, pending.messages.len(), is_taken) {
            self.fail_in_process(&mut rounds, meeting, error.clone());
            return Err(error);
        }
        pending.messages[rank as usize] = Some(Box::new(message));
        pending.missing -= 1;
        let summary = pending.summary.clone();
        if pending.missing > 0 {
            return Ok(summary);
        }
        let messages = std::mem::take(&mut pending.messages);
        rounds.pending.remove(&meeting);
        drop(rounds);
        let of_one_kind = "a meeting's number fixes the type of its messages";
        let messages = messages.into_iter().flatten();
        let messages = messages.map(|message| *message.downcast().expect(of_one_kind)).collect();
        summary.get_or_init(|| Ok(Arc::new(summarise(messages))));
        self.completed.fetch_add(1, Ordering::Relaxed);
        Ok(summary)
    }

    fn fail_in_process(&self, rounds: &mut Rounds, meeting: Meeting, error: Error) {
        if let Some(pending) = rounds.pending.remove(&meeting) {
            pending.summary.get_or_init(|| Err(error.clone()));
            self.completed.fetch_add(1, Ordering::Relaxed);
        }
        rounds.failed.insert(meeting, error);
    }

    /// Ends a meeting with `error`, for the ranks that are at it and for those that come later.
    pub fn fail(&self, meeting: Meeting, error: Error) {
        match &self.courier {
            Some(courier) => courier.fail(meeting, None, error),
            None => self.fail_in_process(&mut self.rounds.lock(), meeting, error),
        }
    }

    /// Like [`Self::fail`], but only if the meeting still waits for `rank`. The caller has posted.
    pub(super) fn fail_if_absent(&self, meeting: Meeting, rank: Rank, error: Error) {
        if let Some(courier) = &self.courier {
            return courier.fail(meeting, Some(rank), error);
        }
        let mut rounds = self.rounds.lock();
        let pending = rounds.pending.get(&meeting);
        if pending.is_some_and(|pending| matches!(pending.messages.get(rank as usize), Some(None)))
        {
            self.fail_in_process(&mut rounds, meeting, error);
        }
    }

    /// How many meetings have ended. Polling again is useless until this changes.
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }
}

impl<S: Any + Send + Sync> Ticket<S> {
    pub fn summary(&self) -> Result<Option<Arc<S>>> {
        if self.summary.get().is_none()
            && let Some((parcel, open)) = &self.posted
            && let Some(all) = parcel.answer()?
        {
            let _ = self.summary.set(Ok(Arc::new(open(&all)?)));
        }
        let summary = self.summary.get().cloned().transpose()?;
        Ok(summary.and_then(|summary| summary.downcast().ok()))
    }

    /// The first rank that has not arrived.
    pub fn absentee(&self) -> Option<Rank> {
        if let Some((parcel, _)) = &self.posted {
            return parcel.absentee();
        }
        let mut rounds = self.rendezvous.rounds.lock();
        let Pending { messages, first_missing, .. } = rounds.pending.get_mut(&self.meeting)?;
        *first_missing += messages[*first_missing..].iter().position(Option::is_none)?;
        Some(*first_missing as Rank)
    }
}

impl<S> Drop for Ticket<S> {
    fn drop(&mut self) {
        if self.summary.get().is_some() {
            return;
        }
        let mut rounds = self.rendezvous.rounds.lock();
        let Some(pending) = rounds.pending.get_mut(&self.meeting) else { return };
        if Arc::ptr_eq(&pending.summary, &self.summary) {
            pending.messages[self.rank as usize] = None;
            pending.missing += 1;
            pending.first_missing = pending.first_missing.min(self.rank as usize);
            if pending.missing as usize == pending.messages.len() {
                rounds.pending.remove(&self.meeting);
            }
        }
    }
}
