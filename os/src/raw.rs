//! Host memory by address.
//!
//! Every function here dereferences an integer. The caller guarantees that the range is mapped for
//! as long as the call or its result lasts, and that no other thread makes a conflicting
//! non-atomic access meanwhile.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use ringwright_types::Address;

#[inline]
pub fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// # Safety
/// As the module says. The word must be aligned, and used only atomically.
#[inline]
pub unsafe fn word<'a>(address: Address) -> &'a AtomicU64 {
    // SAFETY: the caller vouches for the word.
    unsafe { AtomicU64::from_ptr(pointer(address).cast()) }
}

/// # Safety
/// As the module says.
#[inline]
pub unsafe fn bytes<'a>(address: Address, length: u64) -> &'a [u8] {
    // SAFETY: the caller vouches for the range.
    unsafe { slice::from_raw_parts(pointer(address), length as usize) }
}

/// # Safety
/// As the module says.
#[inline]
pub unsafe fn bytes_mut<'a>(address: Address, length: u64) -> &'a mut [u8] {
    // SAFETY: the caller vouches for the range.
    unsafe { slice::from_raw_parts_mut(pointer(address), length as usize) }
}

/// # Safety
/// As the module says.
pub unsafe fn zero(address: Address, length: u64) {
    // SAFETY: the caller vouches for the range.
    unsafe { ptr::write_bytes(pointer(address), 0, length as usize) }
}

/// # Safety
/// As the module says.
#[inline]
pub unsafe fn write(address: Address, data: &[u8]) {
    // SAFETY: the caller vouches for the range, and `data` is borrowed, so it is other memory.
    unsafe { ptr::copy_nonoverlapping(data.as_ptr(), pointer(address), data.len()) }
}

/// # Safety
/// As the module says.
pub unsafe fn read(address: Address, data: &mut [u8]) {
    // SAFETY: the caller vouches for the range, and `data` is borrowed, so it is other memory.
    unsafe { ptr::copy_nonoverlapping(pointer(address), data.as_mut_ptr(), data.len()) }
}

/// The ranges may overlap.
///
/// # Safety
/// As the module says.
#[inline]
pub unsafe fn copy(from: Address, to: Address, length: u64) {
    if from != to {
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy(pointer(from), pointer(to), length as usize) }
    }
}

/// # Safety
/// As for [`word`], for each of the words.
pub unsafe fn load_words(address: Address, words: &mut [u64]) {
    for (index, value) in words.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the words.
        *value = unsafe { word(address + 8 * index as u64) }.load(Ordering::Acquire);
    }
}

/// Stores the first word last, and with a full fence. Revoking a handshake relies on that order.
///
/// # Safety
/// As for [`word`], for each of the words.
#[inline]
pub unsafe fn store_words(address: Address, words: &[u64]) {
    for (index, &value) in words.iter().enumerate().rev() {
        let order = if index == 0 { Ordering::SeqCst } else { Ordering::Release };
        // SAFETY: the caller vouches for the words.
        unsafe { word(address + 8 * index as u64) }.store(value, order);
    }
}
