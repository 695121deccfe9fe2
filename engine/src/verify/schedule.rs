//! Runs all ranks' steps in one order, and uses vector clocks to speak for every order.
//!
//! Each flag has one sender and one waiter, so what is ordered does not depend on the schedule:
//! one run without a race or a deadlock proves that no run has one.

use std::collections::VecDeque;

use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use crate::plan::{Actions, Cursor, Plan, Protocol, Semaphore};
use crate::protocol::executor::EXIT_BARRIER;

/// The flag that stands for a greeting.
pub const GREETING: u8 = u8::MAX;

/// For each thread, how many of its steps are known to be over.
pub type Clock = Vec<u32>;

/// A rank's channels, run one after another.
pub struct Thread {
    pub rank: Rank,
    pub clock: Clock,
    steps: VecDeque<(u32, Actions)>,
    /// The channels and peers whose greetings it has received.
    pub greetings: Vec<(u32, Rank)>,
}

/// A channel's steps, with the greetings and farewells that a lane adds.
fn channel_steps(plan: &Plan, channel: u32, partner: Rank) -> Vec<Actions> {
    let exchange = |flag| {
        let flags = plan
            .program(channel)
            .handshake_peers(plan.rank, partner)
            .map(|peer| Semaphore { peer, index: flag });
        let signals: Vec<_> = flags.collect();
        [
            Actions { signals: signals.clone(), ..Actions::default() },
            Actions { waits: signals, ..Actions::default() },
        ]
    };
    let (mut cursor, mut actions, mut steps) =
        (Cursor::new(plan, channel, partner), Actions::default(), Vec::new());
    while cursor.next(plan, &mut actions) {
        steps.push(actions.clone());
    }
    let greet_at = match plan.protocol {
        Protocol::Ll => steps.iter().position(Actions::reads_ll_buffer).unwrap_or(steps.len()),
        _ => 0,
    };
    steps.splice(greet_at..greet_at, exchange(GREETING));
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
                    greetings: Vec::new(),
                });
            }
            let steps = channel_steps(plan, channel, partner(plan.rank))
                .into_iter()
                .map(|step| (channel, step));
            threads.last_mut().expect("channel 0 starts a thread").steps.extend(steps);
        }
    }
    let count = threads.len();
    threads.iter_mut().for_each(|thread| thread.clock = vec![0; count]);
    threads
}

#[derive(Default)]
struct FlagState {
    /// The sender's clock, while the flag is up.
    raised: Option<Clock>,
    /// The thread and step that last lowered it.
    lowered: Option<(usize, u32)>,
}

/// Runs every thread to its end, handing each step's moves to `perform`.
pub fn run(
    threads: &mut [Thread],
    mut perform: impl FnMut(usize, &Thread, u32, &Actions) -> Result<(), String>,
) -> Result<(), String> {
    // By channel, sender, waiter and flag.
    let mut flags = FxHashMap::<(u32, Rank, Rank, u8), FlagState>::default();
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        for (index, thread) in threads.iter_mut().enumerate() {
            let rank = thread.rank;
            while let Some((channel, actions)) = thread.steps.pop_front_if(|(channel, actions)| {
                let is_up = |wait: &Semaphore| {
                    flags
                        .get(&(*channel, wait.peer, rank, wait.index))
                        .is_some_and(|f| f.raised.is_some())
                };
                actions.waits.iter().all(is_up)
            }) {
                progressed = true;
                for &Semaphore { peer, index: flag } in &actions.waits {
                    let state = flags.entry((channel, peer, rank, flag)).or_default();
                    let sender = state
                        .raised
                        .take()
                        .ok_or(format!("rank {rank} waits twice for one signal"))?;
                    thread
                        .clock
                        .iter_mut()
                        .zip(sender)
                        .for_each(|(own, theirs)| *own = theirs.max(*own));
                    state.lowered = Some((index, thread.clock[index]));
                    thread.greetings.extend((flag == GREETING).then_some((channel, peer)));
                }
                perform(index, thread, channel, &actions)
                    .map_err(|fault| format!("rank {rank} {fault}"))?;
                thread.clock[index] += 1;
                for &Semaphore { peer, index: flag } in &actions.signals {
                    let state = flags.entry((channel, rank, peer, flag)).or_default();
                    if state.raised.is_some()
                        || state.lowered.is_some_and(|(waiter, step)| thread.clock[waiter] <= step)
                    {
                        return Err(format!(
                            "rank {rank} may raise a flag that rank {peer} has not lowered"
                        ));
                    }
                    if flag != GREETING && !thread.greetings.contains(&(channel, peer)) {
                        return Err(format!(
                            "rank {rank} signals rank {peer} without its greeting"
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
    match flags.iter().find(|(_, state)| state.raised.is_some()) {
        Some(((_, sender, waiter, _), _)) => {
            Err(format!("rank {sender} leaves a flag up at rank {waiter}"))
        }
        None => Ok(()),
    }
}
