//! The collective engine: plans, algorithms, communicators and the memory ledger.
//!
//! The engine does no I/O. It reads no clock, starts no thread and opens no socket, so the same
//! code drives real devices and the simulator. This crate is internal to Ringwright; programs use
//! `ringwright-runtime`.
//!
//! The modules form layers, and each uses only those before it: [`plan`], [`topology`],
//! [`algorithms`], [`arithmetic`], [`verify`], [`config`], [`protocol`], [`tuner`], [`hal`],
//! [`memory`], [`bootstrap`] and [`comm`].

pub mod algorithms;
pub mod arithmetic;
pub mod bootstrap;
pub mod comm;
pub mod config;
pub mod hal;
pub mod memory;
pub mod plan;
pub mod protocol;
pub mod rank_order;
pub mod topology;
pub mod tuner;
pub mod verify;
