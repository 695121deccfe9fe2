//! The root's part in set-up: it gathers each round's messages, and fails a round that can no longer
//! complete. It has no socket; each call returns the frames to send.

use std::collections::{HashMap, VecDeque};

use ringwright_engine::bootstrap::{FailedRounds, RoundId, check_claim};
use ringwright_engine::comm::check_rank;
use ringwright_types::{Error, Rank, Result, require};

use crate::endpoint::ProcessId;
use crate::frame::{Frame, Outgoing, ToRoot, to_each};

/// Set-ups that are remembered after their end, for ranks that come late.
const ENDED_SETUPS: usize = 64;

#[derive(Clone, Default)]
struct Slot {
    /// Known once the rank has reserved its place or posted.
    process: Option<ProcessId>,
    message: Option<Vec<u8>>,
}

struct Round {
    slots: Vec<Slot>,
    missing: usize,
}

/// A set-up that has been through its first round.
struct Setup {
    processes: Vec<ProcessId>,
    /// Why its later rounds cannot complete.
    error: Option<Error>,
    has_ended: bool,
}

#[derive(Default)]
pub struct BootstrapRoot {
    rounds: HashMap<RoundId, Round>,
    failed: FailedRounds,
    setups: HashMap<u128, Setup>,
    /// The oldest first.
    ended: VecDeque<u128>,
}

impl BootstrapRoot {
    pub fn handle(&mut self, from: ProcessId, request: ToRoot) -> Outgoing {
        match request {
            ToRoot::Reserve { id, rank, ranks } => {
                self.claim(from, RoundId::first(id), rank, ranks, None)
            }
            ToRoot::Post { round_id, rank, ranks, message } => {
                self.claim(from, round_id, rank, ranks, Some(message))
            }
            ToRoot::Withdraw { round_id, rank } => {
                self.withdraw(from, round_id, rank);
                Outgoing::new()
            }
            ToRoot::Fail { round_id, if_missing, error } => {
                let slot = |rank: Rank| self.rounds.get(&round_id)?.slots.get(rank as usize);
                let is_absent = |rank| slot(rank).is_some_and(|slot| slot.message.is_none());
                if if_missing.is_none_or(is_absent) {
                    self.fail(round_id, error)
                } else {
                    Outgoing::new()
                }
            }
            ToRoot::Abort { id, rank } => self.abort(from, id, rank),
            ToRoot::Finish { id } => {
                self.end_setup(id);
                Outgoing::new()
            }
            ToRoot::WhoIsAbsent { round_id } => {
                let slots = self.rounds.get(&round_id).map_or(&[][..], |round| &round.slots);
                match slots.iter().position(|slot| slot.message.is_none()) {
                    Some(rank) => vec![(from, Frame::Absent { round_id, rank: rank as Rank })],
                    None => Outgoing::new(),
                }
            }
        }
    }

    /// Takes a reservation, which has no message, or a post.
    fn claim(
        &mut self,
        from: ProcessId,
        round_id: RoundId,
        rank: Rank,
        ranks: u32,
        message: Option<Vec<u8>>,
    ) -> Outgoing {
        let is_post = message.is_some();
        let rejection = |error| {
            let answer = Frame::Answer { round_id, rank: Some(rank), messages: Err(error) };
            Outgoing::from_iter(is_post.then_some((from, answer)))
        };
        if let Err(error) = self.check_round(from, round_id, rank, ranks) {
            return rejection(error);
        }
        match self.fill_slot(from, round_id, rank, ranks, message) {
            Ok(0) => self.complete(round_id),
            Ok(_) => Outgoing::new(),
            Err(error) => [rejection(error.clone()), self.fail(round_id, error)].concat(),
        }
    }

    /// Refuses a rank that comes to a round that has failed, or to another communicator's id.
    fn check_round(
        &self,
        from: ProcessId,
        round_id: RoundId,
        rank: Rank,
        ranks: u32,
    ) -> Result<()> {
        if let Some(error) = self.failed.get(round_id) {
            return Err(error.clone());
        }
        let RoundId { comm: id, number: round } = round_id;
        let Some(setup) = self.setups.get(&id) else { return Ok(()) };
        if round > 0 {
            return setup.error.clone().map_or(Ok(()), Err);
        }
        let used_by = setup.processes.len();
        require!(
            used_by == ranks as usize && setup.processes.get(rank as usize) == Some(&from),
            "rank {rank} of {ranks} has an id that {used_by} other ranks have already used"
        );
        Ok(())
    }

    /// Returns how many ranks have yet to post.
    fn fill_slot(
        &mut self,
        from: ProcessId,
        round_id: RoundId,
        rank: Rank,
        ranks: u32,
        message: Option<Vec<u8>>,
    ) -> Result<usize> {
        check_rank(rank, ranks)?;
        let count = ranks as usize;
        let new_round = || Round { slots: vec![Slot::default(); count], missing: count };
        let round = self.rounds.entry(round_id).or_insert_with(new_round);
        let is_taken = round.slots.get(rank as usize).is_some_and(|slot| {
            slot.message.is_some() || slot.process.is_some_and(|process| process != from)
        });
        check_claim(rank, ranks, round.slots.len(), is_taken)?;
        round.missing -= usize::from(message.is_some());
        round.slots[rank as usize] = Slot { process: Some(from), message };
        Ok(round.missing)
    }

    fn complete(&mut self, round_id: RoundId) -> Outgoing {
        let slots = self.rounds.remove(&round_id).into_iter().flat_map(|round| round.slots);
        let (processes, messages): (Vec<_>, _) =
            slots.filter_map(|slot| slot.process.zip(slot.message)).unzip();
        let answer = Frame::Answer { round_id, rank: None, messages: Ok(messages) };
        let outgoing = to_each(processes.iter().copied(), &answer);
        if let RoundId { comm: id, number: 0 } = round_id {
            self.failed.remove(id);
            self.ended.retain(|&ended| ended != id);
            self.setups.insert(id, Setup { processes, error: None, has_ended: false });
        }
        outgoing
    }

    /// Returns whether the rank was in the round.
    fn withdraw(&mut self, from: ProcessId, round_id: RoundId, rank: Rank) -> bool {
        let Some(round) = self.rounds.get_mut(&round_id) else { return false };
        let own = round.slots.get_mut(rank as usize).filter(|slot| slot.process == Some(from));
        let Some(slot) = own.map(std::mem::take) else { return false };
        round.missing += usize::from(slot.message.is_some());
        if round.slots.iter().all(|slot| slot.process.is_none()) {
            self.rounds.remove(&round_id);
        }
        true
    }

    /// Ends a round, for the ranks that are in it and for those that come later.
    pub fn fail(&mut self, round_id: RoundId, error: Error) -> Outgoing {
        self.failed.insert(round_id, error.clone());
        let slots = self.rounds.remove(&round_id).into_iter().flat_map(|round| round.slots);
        let waiting = slots.filter_map(|slot| slot.message.and(slot.process));
        to_each(waiting, &Frame::Answer { round_id, rank: None, messages: Err(error) })
    }

    fn abort(&mut self, from: ProcessId, id: u128, rank: Rank) -> Outgoing {
        if self.withdraw(from, RoundId::first(id), rank) {
            return Outgoing::new();
        }
        let is_member = |setup: &&Setup| setup.processes.get(rank as usize) == Some(&from);
        let Some(setup) =
            self.setups.get(&id).filter(is_member).filter(|setup| setup.error.is_none())
        else {
            return Outgoing::new();
        };
        // Others may have had the last round's answer, and think that the rank is with them.
        let warnings = to_each(setup.processes.iter().copied(), &Frame::Aborted { id, rank });
        [self.fail_setup(id, &Error::Aborted { rank }), warnings].concat()
    }

    fn fail_setup(&mut self, id: u128, error: &Error) -> Outgoing {
        if let Some(setup) = self.setups.get_mut(&id) {
            setup.error = Some(error.clone());
        }
        self.end_setup(id);
        let later = self.rounds.keys().filter(|round| round.comm == id && round.number > 0);
        let later: Vec<_> = later.copied().collect();
        later.into_iter().flat_map(|round_id| self.fail(round_id, error.clone())).collect()
    }

    fn end_setup(&mut self, id: u128) {
        let Some(setup) = self.setups.get_mut(&id).filter(|setup| !setup.has_ended) else { return };
        setup.has_ended = true;
        self.ended.push_back(id);
        if self.ended.len() > ENDED_SETUPS
            && let Some(oldest) = self.ended.pop_front()
        {
            self.setups.remove(&oldest);
        }
    }

    pub fn on_death(&mut self, process: ProcessId) -> Outgoing {
        let died = |rank: usize| Error::Died { rank: rank as Rank };
        let mut rounds = Vec::new();
        for (&round_id, round) in &self.rounds {
            if let Some(rank) = round.slots.iter().position(|slot| slot.process == Some(process)) {
                rounds.push((round_id, died(rank)));
            }
        }
        let mut setups = Vec::new();
        for (&id, setup) in self.setups.iter().filter(|(_, setup)| !setup.has_ended) {
            if let Some(rank) = setup.processes.iter().position(|&member| member == process) {
                setups.push((id, died(rank)));
            }
        }
        let mut outgoing = Outgoing::new();
        for (round_id, error) in rounds {
            outgoing.extend(self.fail(round_id, error));
        }
        for (id, error) in setups {
            outgoing.extend(self.fail_setup(id, &error));
        }
        outgoing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: u128 = 7;

    fn post(root: &mut BootstrapRoot, round: u64, rank: Rank, ranks: u32) -> Outgoing {
        let request = ToRoot::Post {
            round_id: RoundId { comm: ID, number: round },
            rank,
            ranks,
            message: vec![],
        };
        root.handle(100 + u64::from(rank), request)
    }

    /// Each process that is sent an error, and its text.
    fn errors(outgoing: Outgoing) -> Vec<(ProcessId, String)> {
        let error = |(process, frame)| match frame {
            Frame::Answer { messages: Err(error), .. } => Some((process, error.to_string())),
            _ => None,
        };
        outgoing.into_iter().filter_map(error).collect()
    }

    #[test]
    fn a_death_after_a_reservation_fails_early_and_late_ranks() {
        let mut root = BootstrapRoot::default();
        root.handle(101, ToRoot::Reserve { id: ID, rank: 1, ranks: 3 });
        assert_eq!(post(&mut root, 0, 0, 3), []);
        assert_eq!(errors(root.on_death(101)), [(100, "rank 1 has died".into())]);
        assert_eq!(errors(post(&mut root, 0, 2, 3)), [(102, "rank 1 has died".into())]);
    }

    #[test]
    fn a_death_between_rounds_fails_the_next() {
        let mut root = BootstrapRoot::default();
        post(&mut root, 0, 0, 2);
        assert_eq!(post(&mut root, 0, 1, 2).len(), 2);
        assert_eq!(root.on_death(101), []);
        assert_eq!(errors(post(&mut root, 1, 0, 2)), [(100, "rank 1 has died".into())]);
    }

    #[test]
    fn a_wrong_count_fails_every_rank_but_never_a_finished_round() {
        let mut root = BootstrapRoot::default();
        post(&mut root, 0, 0, 3);
        assert_eq!(errors(post(&mut root, 0, 1, 4)).len(), 2);
        assert_eq!(errors(post(&mut root, 0, 2, 3))[0].1, "rank 1 expects 4 ranks, another rank 3");

        let mut root = BootstrapRoot::default();
        post(&mut root, 0, 0, 2);
        post(&mut root, 0, 1, 2);
        assert!(errors(post(&mut root, 0, 2, 3))[0].1.contains("already used"));
        assert_eq!(root.handle(102, ToRoot::Abort { id: ID, rank: 1 }), []);
        assert_eq!(post(&mut root, 1, 0, 2), []);
    }

    #[test]
    fn a_rank_that_has_posted_is_not_absent() {
        let mut root = BootstrapRoot::default();
        post(&mut root, 0, 0, 3);
        post(&mut root, 0, 1, 3);
        let report = |rank| ToRoot::Fail {
            round_id: RoundId::first(ID),
            if_missing: Some(rank),
            error: Error::Left { rank },
        };
        assert_eq!(root.handle(100, report(1)), []);
        assert_eq!(errors(root.handle(100, report(2))).len(), 2);
    }
}
