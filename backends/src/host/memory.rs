//! Host memory by address: allocation, atomic words and moves.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{alloc, ptr, slice};

use parking_lot::Mutex;
use ringwright_engine::arithmetic::{Operands, ReduceCopyArgs};
use ringwright_engine::hal::MemoryInfo;
use ringwright_engine::protocol::DevComm;
use ringwright_engine::protocol::executor::SyncMemory;
use ringwright_types::{Address, Error, Rank, Result};

fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

#[derive(Default)]
pub struct Heap {
    layouts: Mutex<BTreeMap<Address, Layout>>,
}

impl Heap {
    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        let full = Error::OutOfMemory { requested: bytes };
        // The kernel overcommits, and would kill the process later rather than refuse now.
        if bytes > 1 << 26 && system_memory().is_some_and(|memory| bytes > memory.free) {
            return Err(full);
        }
        let size = usize::try_from(bytes.max(1)).ok();
        let layout =
            size.and_then(|size| Layout::from_size_align(size, 256).ok()).ok_or(full.clone())?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            return Err(full);
        }
        let address = start.expose_provenance() as Address;
        self.layouts.lock().insert(address, layout);
        Ok(address)
    }

    pub fn free(&self, address: Address) {
        if let Some(layout) = self.layouts.lock().remove(&address) {
            // SAFETY: `allocate` made this address with this layout, and it is freed once.
            unsafe { alloc::dealloc(pointer(address), layout) }
        }
    }
}

/// What Linux says of the machine's memory; `None` elsewhere.
pub fn system_memory() -> Option<MemoryInfo> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.trim().trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
    };
    Some(MemoryInfo { free: field("MemAvailable:")?, total: field("MemTotal:")? })
}

pub fn word<'a>(address: Address) -> &'a AtomicU64 {
    // SAFETY: the `Device` contract makes this a live, aligned word that is only used atomically.
    unsafe { AtomicU64::from_ptr(pointer(address).cast()) }
}

/// Starts taking a word's cache line from its readers, so that a later store need not wait for that.
pub fn claim_line(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and processors without this one take it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = word;
}

pub fn zero(address: Address, bytes: u64) {
    // SAFETY: the `Device` contract makes the range live and unused by any stream.
    unsafe { ptr::write_bytes(pointer(address), 0, bytes as usize) }
}

pub fn write(address: Address, data: &[u8]) {
    // SAFETY: as for `zero`; `data` is a Rust borrow, so it is other memory.
    unsafe { ptr::copy_nonoverlapping(data.as_ptr(), pointer(address), data.len()) }
}

pub fn read(address: Address, data: &mut [u8]) {
    // SAFETY: as for `write`.
    unsafe { ptr::copy_nonoverlapping(pointer(address), data.as_mut_ptr(), data.len()) }
}

pub fn read_words(address: Address, words: &mut [u64]) {
    words
        .iter_mut()
        .zip((address..).step_by(8))
        .for_each(|(each, at)| *each = word(at).load(Ordering::Acquire));
}

/// Counts the elements that differ, and overwrites `actual` with the complement of `expected`.
pub fn verify(actual: Address, expected: Address, elements: u64, element_bytes: u64) -> u64 {
    let bytes = (elements * element_bytes) as usize;
    // SAFETY: the `Device` contract makes these live, distinct ranges that only this stream uses.
    let (actual, expected) = unsafe {
        (
            slice::from_raw_parts_mut(pointer(actual), bytes),
            slice::from_raw_parts(pointer(expected), bytes),
        )
    };
    ringwright_engine::hal::verify(actual, expected, element_bytes)
}

/// The words of arenas, pools and status blocks.
pub struct Words<'a>(pub &'a DevComm);

impl SyncMemory for Words<'_> {
    fn load(&mut self, address: Address) -> u64 {
        word(address).load(Ordering::SeqCst)
    }

    fn store(&mut self, address: Address, value: u64) {
        word(address).store(value, Ordering::Release);
    }

    fn update(&mut self, address: Address, change: impl Fn(u64) -> u64) -> u64 {
        let (Ok(old) | Err(old)) =
            word(address).fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
        old
    }

    fn send(&mut self, peer: Rank, address: Address, words: &[u64]) {
        match self.0.transport_to(peer) {
            Some(network) => network.put_words(peer, address, words),
            None => write_words(address, words),
        }
    }
}

/// The first word goes last and with a full fence: a retraction relies on its order.
pub fn write_words(address: Address, words: &[u64]) {
    for (index, &value) in words.iter().enumerate().rev() {
        let order = if index == 0 { Ordering::SeqCst } else { Ordering::Release };
        word(address + 8 * index as u64).store(value, order);
    }
}

/// Lends a range that a lane has been granted.
pub fn with_bytes(address: Address, bytes: u64, read: impl FnOnce(&[u8])) {
    // SAFETY: the range is live, and the plan's flags keep writers away during the move.
    read(unsafe { slice::from_raw_parts(pointer(address), bytes as usize) })
}

/// The operands of a move that a lane has been granted.
#[derive(Default)]
pub struct Addresses {
    pub sources: Vec<Address>,
    pub destinations: Vec<Address>,
}

impl Addresses {
    #[inline]
    pub fn set(
        &mut self,
        sources: impl Iterator<Item = Address>,
        destinations: impl Iterator<Item = Address>,
    ) {
        self.sources.clear();
        self.sources.extend(sources);
        self.destinations.clear();
        self.destinations.extend(destinations);
    }
}

impl Operands for Addresses {
    #[inline(always)]
    fn source(&self, index: usize, bytes: Range<usize>) -> &[u8] {
        // SAFETY: the plan's flags keep writers away during the move, and the borrow of `self`
        // ends before `store` can write the same bytes.
        unsafe { slice::from_raw_parts(pointer(self.sources[index]).add(bytes.start), bytes.len()) }
    }

    #[inline(always)]
    fn store(&mut self, offset: usize, data: &[u8]) {
        self.destinations.iter().for_each(|&destination| write(destination + offset as u64, data));
    }
}

/// The instruction sets that reductions are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vectors {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Vectors {
    /// Those that this processor has, narrowest first.
    pub fn available() -> Vec<Self> {
        let mut available = vec![Self::Portable];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            available.extend(has!("avx2").then_some(Self::Avx2));
            available.extend(
                (has!("avx512bw") && has!("avx512dq") && has!("avx512vl")).then_some(Self::Avx512),
            );
        }
        available
    }

    /// `self` must be one of [`Self::available`].
    pub(super) fn perform(self, recipe: &ReduceCopyArgs, operands: &mut Addresses) {
        match self {
            _ if recipe.is_copy() => operands
                .destinations
                .iter()
                .for_each(|&to| copy(operands.sources[0], to, recipe.bytes)),
            _ if recipe.bytes <= 128 => recipe.apply_to_few(operands),
            Self::Portable => recipe.apply(operands),
            // SAFETY: the processor has these features, or `available` would not have listed them.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { apply_avx2(recipe, operands) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { apply_avx512(recipe, operands) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn apply_avx2(recipe: &ReduceCopyArgs, operands: &mut Addresses) {
    recipe.apply(operands);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
fn apply_avx512(recipe: &ReduceCopyArgs, operands: &mut Addresses) {
    recipe.apply(operands);
}

pub fn copy(from: Address, to: Address, bytes: u64) {
    if from != to {
        // SAFETY: both ranges are live, and stream order or the plan's flags keep others away.
        unsafe { ptr::copy(pointer(from), pointer(to), bytes as usize) }
    }
}

#[cfg(test)]
mod tests {
    use ringwright_engine::arithmetic::Reduction;
    use ringwright_types::operation::{Collective, DataType, Operation, ReduceOp};

    use super::*;

    #[test]
    fn every_instruction_set_gives_the_portable_bits() {
        let noise = |seed: u64| {
            (0..4104u64).map(move |i| ((i + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u8)
        };
        let sources: Vec<Vec<u8>> = (0..3).map(|source| noise(source << 20).collect()).collect();
        let address = |bytes: &[u8]| bytes.as_ptr().expose_provenance() as Address;
        for (&data_type, &op) in
            DataType::ALL.iter().flat_map(|t| ReduceOp::ALL.iter().map(move |op| (t, op)))
        {
            let reduction = Reduction::new(
                &Operation::new(Collective::AllReduce, 0, data_type).with_op(op),
                3,
                true,
            );
            let recipe = ReduceCopyArgs {
                reduction,
                bytes: 4104,
                sources: 3,
                own_input: Some(1),
                is_last_reduction: true,
            };
            for vectors in Vectors::available() {
                let mut result = vec![0u8; 4104];
                let destinations = vec![result.as_mut_ptr().expose_provenance() as Address];
                vectors.perform(
                    &recipe,
                    &mut Addresses {
                        sources: sources.iter().map(|s| address(s)).collect(),
                        destinations,
                    },
                );
                assert!(result == recipe.evaluate(sources.clone()), "{data_type} {op} {vectors:?}");
            }
        }
    }
}
