//! A fast path for small LL plans, for when the peers arrive within microseconds.
//!
//! It sends its data and its handshakes as an executor would. If it then meets anything but the
//! right handshakes, an executor starts from the beginning, and only writes the same bytes again.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_engine::arithmetic::ReduceCopyArgs;
use ringwright_engine::plan::{Actions, BufferKind, BufferRef, Cursor, Protocol};
use ringwright_engine::protocol::layout::TAG_SHIFT;
use ringwright_engine::protocol::{DevComm, PadSet, Work, WorkBatch, layout, progress};
use ringwright_engine::tuner::MAX_LL_RANKS;
use ringwright_types::{Address, Rank};

use super::reduce::Vectors;
use crate::raw::{self, Addresses};

const SPINS: u32 = 200;
const RANKS: usize = MAX_LL_RANKS as usize;
/// An LL handshake has two unused words. This flag says that one holds half a word of data, which
/// spares the reader a cache line.
const INLINE_DATA: u64 = 1 << 32;

#[derive(Default)]
struct Ops {
    before_handshakes: Vec<Actions>,
    after_handshakes: Vec<Actions>,
}

fn expand(work: &Work) -> Ops {
    let plan = &work.execution_plan.plan;
    let mut ops = Ops::default();
    let mut cursor = Cursor::new(plan, 0, 0);
    let mut actions = Actions::default();
    let mut has_handshakes = false;
    while cursor.next(plan, &mut actions) {
        if actions.control.is_some() {
            has_handshakes = true;
        } else if has_handshakes {
            ops.after_handshakes.push(std::mem::take(&mut actions));
        } else {
            ops.before_handshakes.push(std::mem::take(&mut actions));
        }
    }
    ops
}

/// Starts taking a word's cache line from its readers, so that a later store need not wait for that.
fn prefetch_for_write(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and processors without this one take it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = word;
}

/// One rank's call. Only [`run`] makes one, so its buffers are live, and all comm buffers are mapped.
struct Exchange<'a> {
    comm: &'a DevComm,
    work: &'a Work,
    /// For each peer, the number of the operation in progress.
    sequences: [u64; RANKS],
    /// For each peer, the word of data that has come in its handshake.
    inline_data: [Option<u64>; RANKS],
}

impl<'a> Exchange<'a> {
    fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let rank = self.comm.rank;
        (0..self.comm.layout.ranks).filter(move |&peer| peer != rank)
    }

    fn sequence(&self, peer: Rank) -> &AtomicU64 {
        // SAFETY: the word is in this rank's comm buffer.
        unsafe { raw::word(self.comm.own().comm_buffer + self.comm.layout.sequence(0, peer)) }
    }

    fn ll_buffer(&self, sender: Rank, receiver: Rank) -> Address {
        let peer = if receiver == self.comm.rank { sender } else { receiver };
        let offset = self.comm.layout.ll_buffer(0, sender, receiver, self.sequences[peer as usize]);
        self.comm.peers[receiver as usize].comm_buffer + offset
    }

    #[inline]
    fn address(&self, buffer: &BufferRef) -> Address {
        let start = match buffer.kind {
            BufferKind::LlBuffer => match &self.inline_data[buffer.sender as usize] {
                Some(data) => ptr::from_ref(data).expose_provenance() as Address,
                None => self.ll_buffer(buffer.sender, buffer.rank),
            },
            BufferKind::Input => self.work.input,
            _ => self.work.output,
        };
        start + buffer.offset
    }

    #[inline]
    fn execute(&self, ops: &[Actions], vectors: Vectors, operands: &mut Addresses) {
        for op in ops {
            for each in op.reduce_copies.iter().filter(|each| each.bytes > 0) {
                let sources = op.sources(each);
                let locate = |buffer| self.address(buffer);
                operands.set(sources.iter().map(locate), op.destinations(each).iter().map(locate));
                let args = ReduceCopyArgs::of(each, sources, self.work.reduction, self.comm.rank);
                // SAFETY: the operands are the call's buffers, and the LL buffers of its sequence.
                unsafe { vectors.perform(&args, operands) };
            }
        }
    }

    fn handshake_words(&self, sender: Rank, receiver: Rank) -> [&'a AtomicU64; 4] {
        let comm = self.comm;
        let peer = if receiver == comm.rank { sender } else { receiver };
        let pad = comm.peers[receiver as usize].comm_buffer + comm.layout.signal_pad(0, sender);
        let start = pad + layout::handshake_offset(self.sequences[peer as usize]);
        // SAFETY: the words are in the receiver's comm buffer.
        [0, 8, 16, 24].map(|offset| unsafe { raw::word(start + offset) })
    }

    fn send_handshake(&self, peer: Rank, [kind, count]: [u64; 2]) {
        let mut payloads = [kind, count, 0, 0];
        if self.work.execution_plan.plan.chunking.shard_end <= 8 {
            // SAFETY: the word is in the peer's comm buffer.
            let data =
                unsafe { raw::word(self.ll_buffer(self.comm.rank, peer)) }.load(Ordering::Relaxed);
            payloads[2] = INLINE_DATA | u64::from(data as u32);
            payloads[3] = INLINE_DATA | (data >> 32);
        }
        let tag = layout::handshake_tag(self.sequences[peer as usize]);
        for (word, payload) in self.handshake_words(self.comm.rank, peer).iter().zip(payloads) {
            word.store(tag | payload, Ordering::Release);
        }
    }

    /// Returns whether the peer's handshake comes, with this signature, in the spins that are left.
    fn receive_handshake(
        &mut self,
        peer: Rank,
        signature: [u64; 2],
        spins: &mut Range<u32>,
    ) -> bool {
        let words = self.handshake_words(peer, self.comm.rank);
        let tag = layout::handshake_tag(self.sequences[peer as usize]);
        for _ in spins {
            let [kind, count, low, high] = words.map(|word| word.load(Ordering::Acquire) ^ tag);
            if [kind, count] == signature && (low | high) >> TAG_SHIFT == 0 {
                if low & high & INLINE_DATA != 0 {
                    self.inline_data[peer as usize] = Some((high << 32) | u64::from(low as u32));
                }
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }
}

/// Returns whether the batch is done.
///
/// # Safety
/// As for `Queue::launch`, on a stream that has nothing else to do.
pub unsafe fn run(batch: &WorkBatch, vectors: Vectors, operands: &mut Addresses) -> bool {
    let [work] = batch.works else { return false };
    let comm = &**batch.dev_comm;
    let plan = &work.execution_plan.plan;
    let comm_buffer = comm.own().comm_buffer;
    let mut exchange = Exchange { comm, work, sequences: [0; _], inline_data: [None; _] };
    // SAFETY: the word is in this rank's comm buffer.
    let failure = unsafe { raw::word(comm_buffer + layout::FAILURE) };
    if plan.protocol != Protocol::Ll
        || plan.channels != 1
        || work.execution_plan.pad_set != PadSet::Collective
        || comm.layout.resources.network.is_some()
        || failure.load(Ordering::Acquire) != 0
    {
        return false;
    }
    let ops = work.execution_plan.compiled_with(|| expand(work));
    for peer in exchange.peers() {
        exchange.sequences[peer as usize] =
            layout::current_sequence(exchange.sequence(peer).load(Ordering::Relaxed));
    }
    exchange.execute(&ops.before_handshakes, vectors, operands);
    let signature = work.execution_plan.operation.signature();
    for peer in exchange.peers() {
        exchange.send_handshake(peer, signature);
    }
    let mut spins = 0..SPINS;
    if !exchange.peers().all(|peer| exchange.receive_handshake(peer, signature, &mut spins)) {
        return false;
    }
    exchange.execute(&ops.after_handshakes, vectors, operands);
    for peer in exchange.peers() {
        let closed = layout::closed(exchange.sequences[peer as usize]);
        exchange.sequence(peer).store(closed, Ordering::Release);
        // The peer has most likely read this line by now, and the next handshake goes there too.
        prefetch_for_write(exchange.handshake_words(comm.rank, peer)[0]);
    }
    // SAFETY: the word is in this rank's comm buffer.
    let moved = unsafe { raw::word(comm_buffer + comm.layout.record(0) + progress::MOVED) };
    moved.store(
        moved.load(Ordering::Relaxed).wrapping_add(plan.chunking.end.max(1)),
        Ordering::Release,
    );
    true
}
