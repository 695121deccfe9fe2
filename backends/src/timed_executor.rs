//! A lane that runs on the host, with a real clock for its deadline.

use std::ops::Deref;
use std::time::Instant;

use ringwright_engine::protocol::executor::{ChannelExecutor, ExecutorEvent, Wait};
use ringwright_engine::protocol::{DevComm, WorkBatch};

use crate::host::Words;

/// Polls of one wait after which the lane looks for failures and the deadline.
const POLLS_PER_WATCH: u32 = 16;

pub struct Watched {
    lane: ChannelExecutor,
    /// The current wait, how often it was polled, and since when it has been watched.
    blocked: Option<(Wait, u32, Option<Instant>)>,
}

impl Deref for Watched {
    type Target = ChannelExecutor;

    fn deref(&self) -> &ChannelExecutor {
        &self.lane
    }
}

impl Watched {
    pub fn all(launch: &WorkBatch, lanes: u32) -> impl Iterator<Item = Self> + use<> {
        ChannelExecutor::for_batch(launch, lanes)
            .into_iter()
            .map(|lane| Self { lane, blocked: None })
    }

    /// `seat` is the lane's own.
    pub fn advance(&mut self, seat: &DevComm) -> ExecutorEvent {
        if let Some((Wait { peer, .. }, ..)) = self.blocked {
            seat.transport_to(peer).into_iter().for_each(|network| network.progress(peer));
        }
        loop {
            match self.lane.poll(&mut Words(seat)) {
                ExecutorEvent::Blocked(wait) if self.fails_in(wait, seat) => {}
                turn => {
                    self.blocked.take_if(|_| turn == ExecutorEvent::ReduceCopy);
                    return turn;
                }
            }
        }
    }

    pub fn abandon(&mut self, seat: &DevComm) {
        self.lane.abort(&mut Words(seat));
    }

    fn fails_in(&mut self, wait: Wait, seat: &DevComm) -> bool {
        self.blocked.take_if(|blocked| blocked.0 != wait);
        let (_, polls, since) = self.blocked.get_or_insert((wait, 0, None));
        *polls = polls.wrapping_add(1);
        if *polls % POLLS_PER_WATCH != 0 {
            return false;
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        self.lane.handle_long_wait(&mut Words(seat), wait, waited)
    }
}
