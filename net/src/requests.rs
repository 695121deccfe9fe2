//! The messages that this process's ranks have posted, and for which they await a root's answer.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringwright_engine::bootstrap::RoundId;
use ringwright_types::{Error, Rank, Result};

use crate::endpoint::ProcessId;

pub struct Request {
    pub round_id: RoundId,
    pub root: ProcessId,
    pub rank: Rank,
    pub answer: OnceLock<Result<Arc<Vec<Vec<u8>>>>>,
    /// The first rank that had not posted when the root was last asked.
    pub absent: Mutex<Option<Rank>>,
}

#[derive(Default)]
pub struct PendingRequests(Mutex<HashMap<RoundId, Vec<Arc<Request>>>>);

impl PendingRequests {
    pub fn add(&self, round_id: RoundId, root: ProcessId, rank: Rank) -> Arc<Request> {
        let request =
            Request { round_id, root, rank, answer: OnceLock::new(), absent: None.into() };
        let request = Arc::new(request);
        self.0.lock().entry(round_id).or_default().push(request.clone());
        request
    }

    pub fn remove(&self, request: &Arc<Request>) {
        let mut all = self.0.lock();
        let Some(of_round) = all.get_mut(&request.round_id) else { return };
        of_round.retain(|other| !Arc::ptr_eq(other, request));
        if of_round.is_empty() {
            all.remove(&request.round_id);
        }
    }

    /// Answers one rank, or else all.
    pub fn answer(&self, round_id: RoundId, rank: Option<Rank>, messages: Result<Vec<Vec<u8>>>) {
        let answer = messages.map(Arc::new);
        let all = self.0.lock();
        let requests = all.get(&round_id).into_iter().flatten();
        for request in requests.filter(|request| rank.is_none_or(|rank| rank == request.rank)) {
            request.answer.get_or_init(|| answer.clone());
        }
    }

    pub fn note_absent(&self, round_id: RoundId, rank: Rank) {
        for request in self.0.lock().get(&round_id).into_iter().flatten() {
            *request.absent.lock() = Some(rank);
        }
    }

    /// The unanswered requests to one root.
    pub fn at(&self, root: ProcessId) -> Vec<Arc<Request>> {
        let is_awaited =
            |request: &&Arc<Request>| request.root == root && request.answer.get().is_none();
        self.0.lock().values().flatten().filter(is_awaited).cloned().collect()
    }

    pub fn fail_all_at(&self, root: ProcessId, error: &Error) {
        for request in self.at(root) {
            request.answer.get_or_init(|| Err(error.clone()));
        }
    }
}
