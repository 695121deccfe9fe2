//! Host memory by address.
//!
//! Every function here is unsafe for one reason: each range that it names must be live host memory,
//! and nothing else may write it meanwhile, or read it while it is written. Atomic words are shared.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use ringwright_types::Address;

pub fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// # Safety
/// The word is aligned and live for `'a`, and is only used atomically.
pub unsafe fn word<'a>(address: Address) -> &'a AtomicU64 {
    // SAFETY: as the caller promises.
    unsafe { AtomicU64::from_ptr(pointer(address).cast()) }
}

/// # Safety
/// The range is live for `'a`, and nothing writes it.
pub unsafe fn bytes<'a>(address: Address, length: u64) -> &'a [u8] {
    // SAFETY: as the caller promises.
    unsafe { slice::from_raw_parts(pointer(address), length as usize) }
}

/// # Safety
/// The range is live for `'a`, and nothing else uses it.
pub unsafe fn bytes_mut<'a>(address: Address, length: u64) -> &'a mut [u8] {
    // SAFETY: as the caller promises.
    unsafe { slice::from_raw_parts_mut(pointer(address), length as usize) }
}

/// # Safety
/// See the module.
pub unsafe fn write(address: Address, data: &[u8]) {
    // SAFETY: as the caller promises. `data` is a Rust borrow, so it is other memory.
    unsafe { ptr::copy_nonoverlapping(data.as_ptr(), pointer(address), data.len()) }
}

/// # Safety
/// See the module.
pub unsafe fn read(address: Address, data: &mut [u8]) {
    // SAFETY: as for `write`.
    unsafe { ptr::copy_nonoverlapping(pointer(address), data.as_mut_ptr(), data.len()) }
}

/// # Safety
/// See the module.
pub unsafe fn copy(from: Address, to: Address, length: u64) {
    if from != to {
        // SAFETY: as the caller promises.
        unsafe { ptr::copy(pointer(from), pointer(to), length as usize) }
    }
}

/// # Safety
/// As for [`word`], for each word.
pub unsafe fn read_words(address: Address, words: &mut [u64]) {
    for (value, at) in words.iter_mut().zip((address..).step_by(8)) {
        // SAFETY: as the caller promises.
        *value = unsafe { word(at) }.load(Ordering::Acquire);
    }
}

/// The words are written in order.
///
/// # Safety
/// As for [`word`], for each word.
pub unsafe fn write_words(address: Address, words: &[u64]) {
    for (&value, at) in words.iter().zip((address..).step_by(8)) {
        // SAFETY: as the caller promises.
        unsafe { word(at) }.store(value, Ordering::Release);
    }
}

/// The operands of a reduce-copy.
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
