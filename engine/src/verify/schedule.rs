//! Runs all ranks' ops in one order, and uses vector clocks to speak for every order.
//!
//! Each semaphore has one sender and one waiter, so what is ordered does not depend on the schedule:
//! one run without a race or a deadlock proves that no run has one.

use std::collections::VecDeque;

use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use crate::plan::{Actions, Control, Cursor, Plan, Semaphore};

/// The semaphore that stands for a handshake.
pub const HANDSHAKE: u8 = u8::MAX;

/// For each thread, how many of its ops are known to be over.
pub type Clock = Vec<u32>;

/// A rank's channels, run one after another.
pub struct Thread {
    pub rank: Rank,
    pub clock: Clock,
    steps: VecDeque<(u32, Actions)>,
    /// The channels and peers whose handshakes it has received.
    pub handshakes: Vec<(u32, Rank)>,
}

/// A channel's ops, with a semaphore for each handshake.
fn channel_steps(plan: &Plan, channel: u32, partner: Rank) -> Vec<Actions> {
    let handshakes = || {
        let peers = plan.handshake_peers(channel, partner);
        peers.map(|peer| Semaphore { peer, index: HANDSHAKE, count: 1 })
    };
    let mut cursor = Cursor::new(plan, channel, partner);
    let mut actions = Actions::default();
    let mut steps = Vec::new();
    while cursor.next(plan, &mut actions) {
        match actions.control {
            Some(Control::SendHandshakes) => actions.signals.extend(handshakes()),
            Some(Control::AwaitHandshakes) => actions.waits.extend(handshakes()),
            // One operation finds scratch free and the inbox empty.
            _ => {}
        }
        steps.push(actions.clone());
    }
    steps
}

pub fn threads(plans: &[Plan], partner: impl Fn(Rank) -> Rank, one_stream: bool) -> Vec<Thread> {
    let mut threads: Vec<Thread> = Vec::new();
    for plan in plans {
        for channel in 0..plan.channels {
            if channel == 0 || !one_stream {
                threads.push(Thread {
                    rank: plan.rank,
                    clock: Vec::new(),
                    steps: VecDeque::new(),
                    handshakes: Vec::new(),
                });
            }
            let steps = channel_steps(plan, channel, partner(plan.rank))
                .into_iter()
                .map(|op| (channel, op));
            threads.last_mut().expect("channel 0 starts a thread").steps.extend(steps);
        }
    }
    let count = threads.len();
    for thread in threads.iter_mut() {
        thread.clock = vec![0; count];
    }
    threads
}

#[derive(Default)]
struct SemaphoreState {
    /// The sender's clock at each signal.
    signals: Vec<Clock>,
    /// The highest count that has been waited for.
    awaited: u32,
}

/// Runs every thread to its end, handing each op's reduce-copies to `perform`.
pub fn run(
    threads: &mut [Thread],
    mut perform: impl FnMut(usize, &Thread, u32, &Actions) -> Result<(), String>,
) -> Result<(), String> {
    // By channel, sender, waiter and semaphore.
    let mut semaphores = FxHashMap::<(u32, Rank, Rank, u8), SemaphoreState>::default();
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        for (index, thread) in threads.iter_mut().enumerate() {
            let rank = thread.rank;
            while let Some((channel, actions)) = thread.steps.pop_front_if(|(channel, actions)| {
                let is_up = |wait: &Semaphore| {
                    semaphores
                        .get(&(*channel, wait.peer, rank, wait.index))
                        .is_some_and(|state| state.signals.len() >= wait.count as usize)
                };
                actions.waits.iter().all(is_up)
            }) {
                progressed = true;
                for &Semaphore { peer, index: semaphore, count } in &actions.waits {
                    let state = semaphores.entry((channel, peer, rank, semaphore)).or_default();
                    for (own, &theirs) in
                        thread.clock.iter_mut().zip(&state.signals[count as usize - 1])
                    {
                        *own = theirs.max(*own);
                    }
                    state.awaited = state.awaited.max(count);
                    if semaphore == HANDSHAKE {
                        thread.handshakes.push((channel, peer));
                    }
                }
                perform(index, thread, channel, &actions)
                    .map_err(|fault| format!("rank {rank} {fault}"))?;
                thread.clock[index] += 1;
                for &Semaphore { peer, index: semaphore, count } in &actions.signals {
                    let state = semaphores.entry((channel, rank, peer, semaphore)).or_default();
                    if count as usize != state.signals.len() + 1 {
                        return Err(format!("rank {rank} signals rank {peer} out of order"));
                    }
                    if semaphore != HANDSHAKE && !thread.handshakes.contains(&(channel, peer)) {
                        return Err(format!(
                            "rank {rank} signals rank {peer} without its handshake"
                        ));
                    }
                    state.signals.push(thread.clock.clone());
                }
            }
        }
    }
    if let Some(stuck) = threads.iter().find(|thread| !thread.steps.is_empty()) {
        return Err(format!(
            "deadlock: rank {} waits for {:?}",
            stuck.rank, stuck.steps[0].1.waits
        ));
    }
    // A signal that nobody awaits could arrive in a later operation, and hide one of that.
    let is_unawaited = |&(key, state): &(&(_, _, _, u8), &SemaphoreState)| {
        key.3 != HANDSHAKE && (state.awaited as usize) < state.signals.len()
    };
    match semaphores.iter().find(is_unawaited) {
        Some(((_, sender, waiter, _), _)) => {
            Err(format!("rank {waiter} never waits for a signal of rank {sender}"))
        }
        None => Ok(()),
    }
}
