//! A lane that runs on the host, with a real clock for its deadline.

use std::ops::Deref;
use std::time::Instant;

use ringwright_engine::lane::{Lane, Turn, Wait};
use ringwright_engine::launch::{Launch, Seat};

use super::memory::Words;

/// Polls of one wait after which the lane looks for failures and the deadline.
const POLLS_PER_WATCH: u32 = 16;

pub struct Watched {
    lane: Lane,
    /// The current wait, how often it was polled, and since when it has been watched.
    blocked: Option<(Wait, u32, Option<Instant>)>,
}

impl Deref for Watched {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        &self.lane
    }
}

impl Watched {
    pub fn all(launch: &Launch, lanes: u32) -> impl Iterator<Item = Self> + use<> {
        Lane::all(launch, lanes).into_iter().map(|lane| Self { lane, blocked: None })
    }

    /// `seat` is the lane's own.
    pub fn advance(&mut self, seat: &Seat) -> Turn {
        if let Some((Wait { peer, .. }, ..)) = self.blocked {
            seat.network_to(peer).into_iter().for_each(|network| network.attend(peer));
        }
        loop {
            match self.lane.advance(&mut Words(seat)) {
                Turn::Blocked(wait) if self.fails_in(wait, seat) => {}
                turn => {
                    self.blocked.take_if(|_| turn == Turn::Move);
                    return turn;
                }
            }
        }
    }

    pub fn abandon(&mut self, seat: &Seat) {
        self.lane.abandon(&mut Words(seat));
    }

    fn fails_in(&mut self, wait: Wait, seat: &Seat) -> bool {
        self.blocked.take_if(|blocked| blocked.0 != wait);
        let (_, polls, since) = self.blocked.get_or_insert((wait, 0, None));
        *polls = polls.wrapping_add(1);
        if *polls % POLLS_PER_WATCH != 0 {
            return false;
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        self.lane.watch(&mut Words(seat), wait, waited)
    }
}
