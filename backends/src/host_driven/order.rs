//! One piece of a move, as words on the desk.

use std::sync::atomic::Ordering;

use ringwright_engine::arithmetic::{RedOp, ReduceCopyArgs, Reduction};
use ringwright_engine::protocol::work_queue::{ITEM_HEADER_WORDS, ITEM_SCALE_IN_MEMORY};
use ringwright_types::Address;
use ringwright_types::operation::DataType;

use crate::host;
use crate::host::Addresses;

const NO_SOURCE: u64 = u32::MAX as u64;

pub fn is_done(at: Address) -> bool {
    host::word(at).load(Ordering::Acquire) == 0
}

pub fn finish(at: Address) {
    host::word(at).store(0, Ordering::Release);
}

pub fn copy(from: Address, to: Address) {
    let counts = host::word(from).load(Ordering::Acquire);
    let words = ITEM_HEADER_WORDS + (counts & NO_SOURCE) + (counts >> 32);
    host::with_bytes(from, 8 * words, |bytes| host::write(to, bytes));
}

pub fn write(
    at: Address,
    recipe: &ReduceCopyArgs,
    Addresses { sources, destinations }: &Addresses,
) {
    let Reduction { data_type, op: fold, scale, is_scale_in_memory, divisor } = recipe.reduction;
    let scale_flag = if is_scale_in_memory { ITEM_SCALE_IN_MEMORY } else { 0 };
    let addresses =
        sources.iter().chain(destinations).zip((at + 8 * ITEM_HEADER_WORDS..).step_by(8));
    addresses.for_each(|(&address, at)| host::word(at).store(address, Ordering::Relaxed));
    let scaled =
        recipe.own_input.filter(|_| scale.is_some()).map_or(NO_SOURCE, |source| source as u64);
    let head: [u64; ITEM_HEADER_WORDS as usize] = [
        (destinations.len() << 32 | sources.len()) as u64,
        scaled << 32 | recipe.bytes,
        scale.unwrap_or(0),
        divisor.filter(|_| recipe.is_last_reduction).unwrap_or(0.0).to_bits(),
        (fold as u64) << 32 | scale_flag | data_type as u64,
    ];
    host::write_words(at, &head);
}

/// What `kernels/steps.cuh` does with an order, for the host.
pub fn read(at: Address, operands: &mut Addresses) -> Option<ReduceCopyArgs> {
    let word = |index: u64| host::word(at + 8 * index).load(Ordering::Acquire);
    let halves = |word: u64| (word & NO_SOURCE, word >> 32);
    let (sources, destinations) = halves(Some(word(0)).filter(|&counts| counts != 0)?);
    let ((bytes, scaled), (data_type, fold)) = (halves(word(1)), halves(word(4)));
    let middle = ITEM_HEADER_WORDS + sources;
    operands.set((ITEM_HEADER_WORDS..middle).map(word), (middle..middle + destinations).map(word));
    let reduction = Reduction {
        data_type: DataType::ALL[data_type as usize],
        op: [RedOp::Sum, RedOp::Prod, RedOp::Min, RedOp::Max][fold as usize],
        scale: Some(word(2)),
        is_scale_in_memory: false,
        divisor: Some(f64::from_bits(word(3))).filter(|&divisor| divisor != 0.0),
    };
    let own_input = (scaled != NO_SOURCE).then_some(scaled as usize);
    Some(ReduceCopyArgs {
        reduction,
        bytes,
        sources: sources as usize,
        own_input,
        is_last_reduction: true,
    })
}
