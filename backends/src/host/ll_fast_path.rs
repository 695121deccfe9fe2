//! A short cut for small packet plans, when the peers come within microseconds.
//!
//! It pushes and greets as a lane would. If it then meets anything but the right greetings, a lane
//! starts from the beginning, and only writes the same bytes again.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_engine::arithmetic::ReduceCopyArgs;
use ringwright_engine::plan::{Actions, BufferKind, BufferRef, Cursor, Protocol};
use ringwright_engine::protocol::layout::TAG_SHIFT;
use ringwright_engine::protocol::{DevComm, Work, WorkBatch, layout, progress};
use ringwright_engine::tuner::MAX_LL_RANKS;
use ringwright_types::{Address, Rank};

use super::memory;
use super::memory::{Addresses, Vectors, word};

const SPINS: u32 = 200;
const RANKS: usize = MAX_LL_RANKS as usize;
/// Marks half a word of data in a packet greeting's unused words, which spares the reader a cache line.
const ENCLOSED: u64 = 1 << 32;

/// The steps that need no greeting, and then the others.
type Steps = [Vec<Actions>; 2];

fn spell_out(job: &Work) -> Steps {
    let (plan, mut steps) = (&job.execution_plan.plan, Steps::default());
    let (mut cursor, mut actions) = (Cursor::new(plan, 0, 0), Actions::default());
    while cursor.next(plan, &mut actions) {
        let is_late = actions.reads_ll_buffer() || !steps[1].is_empty();
        steps[usize::from(is_late)].push(std::mem::take(&mut actions));
    }
    steps
}

/// One rank's call, between its first push and its last store.
struct Exchange<'a> {
    seat: &'a DevComm,
    job: &'a Work,
    /// For each peer, the number of the greeting in progress.
    sequences: [u64; RANKS],
    /// For each peer, the word of data that has come in its greeting.
    enclosed: [Option<u64>; RANKS],
}

impl<'a> Exchange<'a> {
    fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let rank = self.seat.rank;
        (0..self.seat.layout.ranks).filter(move |&peer| peer != rank)
    }

    fn sequence(&self, peer: Rank) -> &AtomicU64 {
        word(self.seat.own().comm_buffer + self.seat.layout.sequence(peer.into()))
    }

    fn inbox(&self, sender: Rank, receiver: Rank) -> Address {
        let peer = if receiver == self.seat.rank { sender } else { receiver };
        let offset = self.seat.layout.ll_buffer(0, sender, receiver, self.sequences[peer as usize]);
        self.seat.peers[receiver as usize].comm_buffer + offset
    }

    #[inline]
    fn address(&self, place: &BufferRef) -> Address {
        let start = match place.kind {
            BufferKind::LlBuffer { sender } => match &self.enclosed[sender as usize] {
                Some(data) => ptr::from_ref(data).expose_provenance() as Address,
                None => self.inbox(sender, place.rank),
            },
            BufferKind::Input => self.job.input,
            _ => self.job.output,
        };
        start + place.offset
    }

    #[inline]
    fn take(&self, steps: &[Actions], vectors: Vectors, operands: &mut Addresses) {
        for step in steps {
            for each in step.reduce_copies.iter().filter(|each| each.bytes > 0) {
                let (sources, locate) = (step.sources(each), |place| self.address(place));
                operands
                    .set(sources.iter().map(locate), step.destinations(each).iter().map(locate));
                vectors.perform(
                    &ReduceCopyArgs::of(each, sources, self.job.reduction, self.seat.rank),
                    operands,
                );
            }
        }
    }

    /// The words of a greeting between this rank and `peer`, and their tag.
    fn greeting(&self, peer: Rank, [sender, receiver]: [Rank; 2]) -> ([&'a AtomicU64; 4], u64) {
        let (seat, number) = (self.seat, self.sequences[peer as usize]);
        let mailbox =
            seat.peers[receiver as usize].comm_buffer + seat.layout.signal_pad(sender.into());
        let start = mailbox + layout::handshake_offset(number);
        ([0, 8, 16, 24].map(|offset| word(start + offset)), layout::handshake_tag(number))
    }

    fn greet(&self, peer: Rank, [kind, count]: [u64; 2]) {
        let is_one_word = self.job.execution_plan.plan.chunking.shard_end <= 8;
        let data =
            is_one_word.then(|| word(self.inbox(self.seat.rank, peer)).load(Ordering::Relaxed));
        let [low, high] = data
            .map_or([0; 2], |data| [data % ENCLOSED, data / ENCLOSED].map(|half| half + ENCLOSED));
        let (words, tag) = self.greeting(peer, [self.seat.rank, peer]);
        words
            .iter()
            .zip([kind, count, low, high])
            .for_each(|(at, payload)| at.store(tag | payload, Ordering::Release));
    }

    /// Returns whether the peer's greeting comes, with this signature, in the spins that are left.
    fn hear(&mut self, peer: Rank, signature: [u64; 2], spins: &mut Range<u32>) -> bool {
        let (words, tag) = self.greeting(peer, [peer, self.seat.rank]);
        spins.any(|_| {
            let [kind, count, low, high] = words.map(|at| at.load(Ordering::Acquire) ^ tag);
            let is_there = [kind, count] == signature && (low | high) >> TAG_SHIFT == 0;
            if !is_there {
                std::hint::spin_loop();
            } else if low & high & ENCLOSED != 0 {
                self.enclosed[peer as usize] = Some(high % ENCLOSED * ENCLOSED + low % ENCLOSED);
            }
            is_there
        })
    }
}

/// Returns whether the launch is done.
pub fn run(
    WorkBatch { dev_comm: seat, works: jobs, .. }: &WorkBatch,
    vectors: Vectors,
    operands: &mut Addresses,
) -> bool {
    let [job] = jobs else { return false };
    let (routine, arena) = (&job.execution_plan, seat.own().comm_buffer);
    let mut exchange = Exchange { seat, job, sequences: [0; _], enclosed: [None; _] };
    if (routine.plan.protocol, routine.plan.channels) != (Protocol::Ll, 1)
        || exchange.peers().any(|peer| seat.transport_to(peer).is_some())
        || word(arena + layout::FAILURE).load(Ordering::Acquire) != 0
    {
        return false;
    }
    let steps = routine.compiled.get_or_init(|| Box::new(spell_out(job)));
    let Some([early, late]) = steps.downcast_ref::<Steps>() else { return false };

    for peer in exchange.peers() {
        exchange.sequences[peer as usize] = exchange.sequence(peer).load(Ordering::Relaxed) + 1;
    }
    exchange.take(early, vectors, operands);
    let (signature, mut spins) = (routine.operation.signature(), 0..SPINS);
    exchange.peers().for_each(|peer| exchange.greet(peer, signature));
    if !exchange.peers().all(|peer| exchange.hear(peer, signature, &mut spins)) {
        return false;
    }
    exchange.take(late, vectors, operands);
    for peer in exchange.peers() {
        exchange.sequence(peer).store(exchange.sequences[peer as usize], Ordering::Release);
        // The peer has most likely read this line by now, and the next greeting goes there too.
        memory::claim_line(exchange.greeting(peer, [seat.rank, peer]).0[0]);
    }
    let moved = word(arena + seat.layout.record(0) + progress::MOVED);
    moved.store(
        moved.load(Ordering::Relaxed).wrapping_add(routine.plan.chunking.end.max(1)),
        Ordering::Release,
    );
    true
}
