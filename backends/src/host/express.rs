//! A short cut for small packet plans, when the peers come within microseconds.
//!
//! It pushes and greets as a lane would. If it then meets anything but the right greetings, a lane
//! starts from the beginning, and only writes the same bytes again.

use std::sync::atomic::Ordering;

use ringwright_engine::arena::{self, GREETING_WORDS, TAG_SHIFT};
use ringwright_engine::arithmetic::Recipe;
use ringwright_engine::launch::{Job, Launch, Seat};
use ringwright_engine::plan::{Actions, Cursor, Path, Place, Space};
use ringwright_engine::policy::MAX_PACKET_RANKS;
use ringwright_engine::{Address, Rank, progress};

use super::memory::{Addresses, Vectors, word};

const SPINS: u32 = 200;

/// The steps that need no greeting, and then the others.
type Steps = [Vec<Actions>; 2];
/// For each peer, the number of the greeting in progress.
type Sequences = [u64; MAX_PACKET_RANKS as usize];

fn spell_out(job: &Job) -> Steps {
    let (plan, mut steps) = (&job.routine.plan, Steps::default());
    let (mut cursor, mut actions) = (Cursor::new(plan, 0, 0), Actions::default());
    while cursor.next(plan, &mut actions) {
        let is_late = actions.reads_inbox() || !steps[1].is_empty();
        steps[usize::from(is_late)].push(std::mem::take(&mut actions));
    }
    steps
}

fn address(place: &Place, job: &Job, seat: &Seat, sequences: &Sequences) -> Address {
    let start = match place.space {
        Space::Inbox { sender } => {
            let peer = if place.rank == seat.rank { sender } else { place.rank };
            let inbox = seat.layout.inbox(0, [sender, place.rank], sequences[peer as usize]);
            seat.peers[place.rank as usize].arena + inbox
        }
        Space::Input => job.input,
        _ => job.output,
    };
    start + place.offset
}

/// Returns whether the launch is done.
pub fn run(Launch { seat, jobs, .. }: &Launch, vectors: Vectors, operands: &mut Addresses) -> bool {
    let ([job], layout, rank) = (jobs, &seat.layout, seat.rank) else { return false };
    let (routine, arena) = (&job.routine, seat.own().arena);
    let peers = || (0..layout.ranks).filter(|&peer| peer != rank);
    let applies = routine.plan.path == Path::Packet && routine.plan.channels == 1;
    if !applies
        || peers().any(|peer| seat.network_to(peer).is_some())
        || word(arena + arena::FAILURE).load(Ordering::Acquire) != 0
    {
        return false;
    }
    let steps = routine.compiled.get_or_init(|| Box::new(spell_out(job)));
    let Some([early, late]) = steps.downcast_ref::<Steps>() else { return false };

    let (sequence, mut sequences) =
        (|peer: Rank| word(arena + layout.sequence(peer.into())), Sequences::default());
    peers().for_each(|peer| sequences[peer as usize] = sequence(peer).load(Ordering::Relaxed) + 1);
    let mut take = |steps: &[Actions]| {
        for (step, each) in
            steps.iter().flat_map(|step| step.moves.iter().map(move |each| (step, each)))
        {
            let (sources, locate) =
                (step.sources(each), |place| address(place, job, seat, &sequences));
            operands.set(sources.iter().map(locate), step.destinations(each).iter().map(locate));
            if each.bytes > 0 {
                vectors.perform(&Recipe::of(each, sources, job.reduction, rank), operands);
            }
        }
    };
    let [kind, count] = routine.operation.signature();
    // The words of a greeting between this rank and `peer`, in the mailbox of one of them.
    let greeting = |peer: Rank, [owner, sender]: [Rank; 2]| {
        let number = sequences[peer as usize];
        let mailbox = seat.peers[owner as usize].arena + layout.mailbox(sender.into());
        let places = (mailbox + number % 2 * GREETING_WORDS * 8..).step_by(8).map(word);
        places.zip([kind, count, 0, 0].map(|payload| number << TAG_SHIFT | payload))
    };

    take(early);
    for peer in peers() {
        greeting(peer, [peer, rank]).for_each(|(at, value)| at.store(value, Ordering::Release));
    }
    let is_there =
        |peer| greeting(peer, [rank, peer]).all(|(at, value)| at.load(Ordering::Acquire) == value);
    let mut spins = 0;
    for peer in peers() {
        while !is_there(peer) {
            spins += 1;
            if spins == SPINS {
                return false;
            }
            std::hint::spin_loop();
        }
    }
    take(late);
    peers().for_each(|peer| sequence(peer).store(sequences[peer as usize], Ordering::Release));
    let moved = word(arena + layout.record(0) + progress::MOVED);
    moved.store(
        moved.load(Ordering::Relaxed).wrapping_add(routine.plan.tiling.end.max(1)),
        Ordering::Release,
    );
    true
}
