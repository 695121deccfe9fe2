//! Runs all ranks' ops in one order, and uses vector clocks to speak for every order.
//!
//! Each semaphore has one sender and one waiter, so what is ordered does not depend on the schedule:
//! one run without a race or a deadlock proves that no run has one.

use std::collections::VecDeque;

use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use crate::plan::{Actions, Cursor, Plan, Protocol, Semaphore};
use crate::protocol::executor::EXIT_BARRIER;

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

/// A channel's ops, with the handshakes and exit barriers that an executor adds.
fn channel_steps(plan: &Plan, channel: u32, partner: Rank) -> Vec<Actions> {
    let exchange = |semaphore| {
        let semaphores = plan
            .program(channel)
            .handshake_peers(plan.rank, partner)
            .map(|peer| Semaphore { peer, index: semaphore });
        let signals: Vec<_> = semaphores.collect();
        [
            Actions { signals: signals.clone(), ..Actions::default() },
            Actions { waits: signals, ..Actions::default() },
        ]
    };
    let mut cursor = Cursor::new(plan, channel, partner);
    let mut actions = Actions::default();
    let mut steps = Vec::new();
    while cursor.next(plan, &mut actions) {
        steps.push(actions.clone());
    }
    let handshake_at = match plan.protocol {
        Protocol::Ll => steps.iter().position(Actions::reads_ll_buffer).unwrap_or(steps.len()),
        _ => 0,
    };
    steps.splice(handshake_at..handshake_at, exchange(HANDSHAKE));
    if plan.protocol == Protocol::Direct {
        steps.extend(exchange(EXIT_BARRIER));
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
struct FlagState {
    /// The sender's clock, while the semaphore is up.
    raised: Option<Clock>,
    /// The thread and op that last lowered it.
    lowered: Option<(usize, u32)>,
}

/// Runs every thread to its end, handing each op's reduce-copies to `perform`.
pub fn run(
    threads: &mut [Thread],
    mut perform: impl FnMut(usize, &Thread, u32, &Actions) -> Result<(), String>,
) -> Result<(), String> {
    // By channel, sender, waiter and semaphore.
    let mut semaphores = FxHashMap::<(u32, Rank, Rank, u8), FlagState>::default();
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        for (index, thread) in threads.iter_mut().enumerate() {
            let rank = thread.rank;
            while let Some((channel, actions)) = thread.steps.pop_front_if(|(channel, actions)| {
                let is_up = |wait: &Semaphore| {
                    semaphores
                        .get(&(*channel, wait.peer, rank, wait.index))
                        .is_some_and(|f| f.raised.is_some())
                };
                actions.waits.iter().all(is_up)
            }) {
                progressed = true;
                for &Semaphore { peer, index: semaphore } in &actions.waits {
                    let state = semaphores.entry((channel, peer, rank, semaphore)).or_default();
                    let sender = state
                        .raised
                        .take()
                        .ok_or(format!("rank {rank} waits twice for one signal"))?;
                    for (own, theirs) in thread.clock.iter_mut().zip(sender) {
                        *own = theirs.max(*own);
                    }
                    state.lowered = Some((index, thread.clock[index]));
                    if semaphore == HANDSHAKE {
                        thread.handshakes.push((channel, peer));
                    }
                }
                perform(index, thread, channel, &actions)
                    .map_err(|fault| format!("rank {rank} {fault}"))?;
                thread.clock[index] += 1;
                for &Semaphore { peer, index: semaphore } in &actions.signals {
                    let state = semaphores.entry((channel, rank, peer, semaphore)).or_default();
                    if state.raised.is_some()
                        || state.lowered.is_some_and(|(waiter, op)| thread.clock[waiter] <= op)
                    {
                        return Err(format!(
                            "rank {rank} may raise a flag that rank {peer} has not lowered"
                        ));
                    }
                    if semaphore != HANDSHAKE && !thread.handshakes.contains(&(channel, peer)) {
                        return Err(format!(
                            "rank {rank} signals rank {peer} without its handshake"
                        ));
                    }
                    state.raised = Some(thread.clock.clone());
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
    match semaphores.iter().find(|(_, state)| state.raised.is_some()) {
        Some(((_, sender, waiter, _), _)) => {
            Err(format!("rank {sender} leaves a flag up at rank {waiter}"))
        }
        None => Ok(()),
    }
}
