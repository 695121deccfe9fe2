//! Workloads, which are the steps that a job's ranks take, and the models that expand into them.
//! This crate is internal to Ringwright.

pub mod model;
mod workload;

pub use workload::{
    Action, BenchStep, Call, CallSite, Group, GroupPlace, Members, ModelUse, Position, Step,
    Workload, visit,
};
