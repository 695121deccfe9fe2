//! The parts of the vendors' C interfaces that Ringwright uses. Each library is loaded at run time.
//!
//! `bindings/generate` writes the modules with bindgen. This crate is internal to Ringwright.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#![allow(clippy::all, reason = "the code is generated")]

pub mod comgr;
pub mod hip;
pub mod hiprtc;
pub mod level_zero;
pub mod libfabric;
