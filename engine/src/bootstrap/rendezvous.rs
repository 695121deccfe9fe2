//! Where ranks hold their rounds: in this process's memory, or through a [`Bootstrap`].

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringwright_types::{Error, Rank, Result, require};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::network::{Bootstrap, BootstrapRequest};
use super::round::{FailedRounds, RankAndSize, RoundId, agree, check_claim};

type Message = Box<dyn Any + Send>;
/// A round's result. The ranks of a process share one, so that thousands of them need no copies.
type Summary = Arc<OnceLock<Result<Arc<dyn Any + Send + Sync>>>>;

struct PendingRound {
    messages: Vec<Option<Message>>,
    missing: u32,
    /// All ranks below this one have arrived.
    first_missing: usize,
    summary: Summary,
}

#[derive(Default)]
struct Rounds {
    pending: FxHashMap<RoundId, PendingRound>,
    failed: FailedRounds,
}

#[derive(Default)]
pub struct Rendezvous {
    rounds: Mutex<Rounds>,
    completed: AtomicU64,
    pub(crate) bootstrap: Option<Arc<dyn Bootstrap>>,
}

/// A rank's part in a round. Dropping it before the round is complete withdraws the rank.
pub struct AllGatherRequest<S> {
    rendezvous: Arc<Rendezvous>,
    round: RoundId,
    rank: Rank,
    summary: Summary,
    remote: Option<RemoteRequest<S>>,
}

struct RemoteRequest<S> {
    request: Box<dyn BootstrapRequest>,
    decode: Decoder<S>,
}

/// Decodes all ranks' messages, and summarises them.
type Decoder<S> = Box<dyn Fn(&[Vec<u8>]) -> Result<S> + Send + Sync>;

fn malformed(error: postcard::Error) -> Error {
    Error::Invalid(format!(
        "a rank's set-up message makes no sense ({error}); are all ranks on one release?"
    ))
}

impl Rendezvous {
    pub fn through(bootstrap: Arc<dyn Bootstrap>) -> Arc<Self> {
        Arc::new(Self { bootstrap: Some(bootstrap), ..Self::default() })
    }

    /// The rendezvous of ranks whose rank 0 is in the process at `address`.
    pub(crate) fn rooted_at(self: &Arc<Self>, address: &[u8]) -> Result<Arc<Self>> {
        match &self.bootstrap {
            Some(bootstrap) => bootstrap.rooted_at(address).map(Self::through),
            None => Ok(self.clone()),
        }
    }

    /// Says that this process will join a new communicator. From when this returns, the other
    /// ranks' initialisations fail if the process dies.
    pub fn reserve(&self, comm: u128, member: RankAndSize) {
        if let Some(bootstrap) = &self.bootstrap {
            bootstrap.reserve(comm, member);
        }
    }

    /// Adds a rank's message. Each process summarises all of them once, for all its ranks.
    pub fn all_gather<M, S>(
        self: &Arc<Self>,
        round: RoundId,
        member: RankAndSize,
        message: M,
        summarise: impl Fn(Vec<M>) -> S + Send + Sync + 'static,
    ) -> Result<AllGatherRequest<S>>
    where
        M: Any + Send + Serialize + DeserializeOwned,
        S: Any + Send + Sync,
    {
        let RankAndSize { rank, ranks } = member;
        let request = |summary, remote| AllGatherRequest {
            rendezvous: self.clone(),
            round,
            rank,
            summary,
            remote,
        };
        let Some(bootstrap) = &self.bootstrap else {
            let summary = self.all_gather_in_process(round, member, message, summarise)?;
            return Ok(request(summary, None));
        };
        let bytes = postcard::to_allocvec(&message).map_err(malformed)?;
        let decode = move |all: &[Vec<u8>]| {
            require!(all.len() == ranks as usize, "{} ranks have answered, not {ranks}", all.len());
            let messages = all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(malformed));
            messages.collect::<Result<_>>().map(&summarise)
        };
        let remote = RemoteRequest {
            request: bootstrap.all_gather(round, member, bytes),
            decode: Box::new(decode),
        };
        Ok(request(Summary::default(), Some(remote)))
    }

    /// Gathers the ranks' results. All get the summary of their values, or the first error.
    pub(crate) fn all_gather_results<T, S>(
        self: &Arc<Self>,
        round: RoundId,
        member: RankAndSize,
        result: Result<T>,
        summarise: fn(Vec<T>) -> S,
    ) -> Result<AllGatherRequest<Result<S>>>
    where
        T: Any + Send + Serialize + DeserializeOwned,
        S: Any + Send + Sync,
    {
        self.all_gather(round, member, result, move |results| agree(results).map(summarise))
    }

    fn all_gather_in_process<M: Any + Send, S: Any + Send + Sync>(
        &self,
        round: RoundId,
        RankAndSize { rank, ranks }: RankAndSize,
        message: M,
        summarise: impl Fn(Vec<M>) -> S,
    ) -> Result<Summary> {
        let mut rounds = self.rounds.lock();
        if let Some(error) = rounds.failed.get(round) {
            return Err(error.clone());
        }
        let pending = rounds.pending.entry(round).or_insert_with(|| PendingRound {
            messages: (0..ranks).map(|_| None).collect(),
            missing: ranks,
            first_missing: 0,
            summary: Summary::default(),
        });
        let is_taken = matches!(pending.messages.get(rank as usize), Some(Some(_)));
        if let Err(error) = check_claim(rank, ranks, pending.messages.len(), is_taken) {
            self.fail_in_process(&mut rounds, round, error.clone());
            return Err(error);
        }
        pending.messages[rank as usize] = Some(Box::new(message));
        pending.missing -= 1;
        let summary = pending.summary.clone();
        if pending.missing > 0 {
            return Ok(summary);
        }
        let messages = std::mem::take(&mut pending.messages);
        rounds.pending.remove(&round);
        drop(rounds);

        let downcast = |message: Message| {
            *message.downcast().expect("a round's number fixes the type of its messages")
        };
        let messages = messages.into_iter().flatten().map(downcast).collect();
        summary.get_or_init(|| Ok(Arc::new(summarise(messages))));
        self.completed.fetch_add(1, Ordering::Relaxed);
        Ok(summary)
    }

    fn fail_in_process(&self, rounds: &mut Rounds, round: RoundId, error: Error) {
        if let Some(pending) = rounds.pending.remove(&round) {
            pending.summary.get_or_init(|| Err(error.clone()));
            self.completed.fetch_add(1, Ordering::Relaxed);
        }
        rounds.failed.insert(round, error);
    }

    /// Ends a round with `error`, for the ranks that are in it and for those that come later.
    pub fn fail(&self, round: RoundId, error: Error) {
        match &self.bootstrap {
            Some(bootstrap) => bootstrap.fail(round, None, error),
            None => self.fail_in_process(&mut self.rounds.lock(), round, error),
        }
    }

    /// Like [`Self::fail`], but only if the round still waits for `rank`. The caller is in it.
    pub(crate) fn fail_if_missing(&self, round: RoundId, rank: Rank, error: Error) {
        if let Some(bootstrap) = &self.bootstrap {
            return bootstrap.fail(round, Some(rank), error);
        }
        let mut rounds = self.rounds.lock();
        let Some(pending) = rounds.pending.get(&round) else { return };
        if matches!(pending.messages.get(rank as usize), Some(None)) {
            self.fail_in_process(&mut rounds, round, error);
        }
    }

    /// How many rounds have ended within this process. Polling again is useless until it changes.
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }
}

impl<S: Any + Send + Sync> AllGatherRequest<S> {
    /// The summary, once all ranks have arrived.
    pub fn poll(&self) -> Result<Option<Arc<S>>> {
        if self.summary.get().is_none()
            && let Some(remote) = &self.remote
            && let Some(messages) = remote.request.poll()?
        {
            let summary = (remote.decode)(&messages)?;
            self.summary.get_or_init(|| Ok(Arc::new(summary)));
        }
        let summary = self.summary.get().cloned().transpose()?;
        Ok(summary.and_then(|summary| summary.downcast().ok()))
    }

    /// The first rank that has not arrived.
    pub fn missing_rank(&self) -> Option<Rank> {
        if let Some(remote) = &self.remote {
            return remote.request.missing_rank();
        }
        let mut rounds = self.rendezvous.rounds.lock();
        let pending = rounds.pending.get_mut(&self.round)?;
        let unchecked = &pending.messages[pending.first_missing..];
        pending.first_missing += unchecked.iter().position(Option::is_none)?;
        Some(pending.first_missing as Rank)
    }
}

impl<S> Drop for AllGatherRequest<S> {
    fn drop(&mut self) {
        if self.summary.get().is_some() {
            return;
        }
        let mut rounds = self.rendezvous.rounds.lock();
        let Some(pending) = rounds.pending.get_mut(&self.round) else { return };
        if Arc::ptr_eq(&pending.summary, &self.summary) {
            pending.messages[self.rank as usize] = None;
            pending.missing += 1;
            pending.first_missing = pending.first_missing.min(self.rank as usize);
            if pending.missing as usize == pending.messages.len() {
                rounds.pending.remove(&self.round);
            }
        }
    }
}
