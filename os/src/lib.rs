//! What Ringwright needs of Linux: shared memory, shared libraries, process hooks and identity.
//! This crate is internal to Ringwright; programs use `ringwright-runtime`.
#![allow(unsafe_code)]

mod backoff;
pub mod descriptors;
pub mod launcher;
pub mod libraries;
pub mod machine;
mod mapping;
pub mod memory;
pub mod pci;
pub mod process;
pub mod raw;

pub use backoff::{Backoff, note_work};
pub use mapping::Mapping;
