//! Where the ranks of one process exchange set-up messages.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Rank, Result, require};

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
}

/// A rank's place at a meeting. Dropping it before the meeting is complete withdraws the rank.
pub struct Ticket<S> {
    rendezvous: Arc<Rendezvous>,
    meeting: Meeting,
    rank: Rank,
    summary: Summary,
    kind: std::marker::PhantomData<fn() -> S>,
}

impl Rendezvous {
    /// Adds a rank's message. The last rank to arrive summarises all of them, once for everyone.
    pub fn post<M: Any + Send, S: Any + Send + Sync>(
        self: &Arc<Self>,
        meeting: Meeting,
        (rank, ranks): (Rank, u32),
        message: M,
        summarise: impl FnOnce(Vec<M>) -> S,
    ) -> Result<Ticket<S>> {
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
        Ok(Ticket {
            rendezvous: self.clone(),
            meeting,
            rank,
            summary,
            kind: std::marker::PhantomData,
        })
    }

    /// How many meetings are complete. Polling again is useless until this changes.
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }
}

impl<S: Any + Send + Sync> Ticket<S> {
    pub fn summary(&self) -> Option<Arc<S>> {
        self.summary.get()?.clone().downcast().ok()
    }

    /// The first rank that has not arrived.
    pub fn absentee(&self) -> Option<Rank> {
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
