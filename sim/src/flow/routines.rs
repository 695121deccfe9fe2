//! One routine for all ranks of a flow.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::arena::Layout;
use ringwright_engine::communicator::Membership;
use ringwright_engine::launch::{Routine, Seat};
use ringwright_engine::operation::Operation;
use ringwright_engine::policy::{Call, Moment, Policy, Reservation};
use rustc_hash::FxHashMap;

use super::CACHED;

/// A policy whose ranks all share one routine. A flow plans each rank afresh and keeps no plan, so
/// a plan for every rank would only take memory.
pub struct SharedRoutines {
    pub inner: Arc<dyn Policy>,
    routines: Mutex<FxHashMap<RoutineKey, KeptRoutine>>,
}

/// A membership's address, and a call on it.
type RoutineKey = (usize, Operation, Option<Role>);
/// The weak reference keeps the membership's address from being reused.
type KeptRoutine = (Weak<Membership>, Arc<Routine>);

impl SharedRoutines {
    pub fn new(inner: Arc<dyn Policy>) -> Self {
        Self { inner, routines: Mutex::default() }
    }
}

impl Policy for SharedRoutines {
    fn layout(&self, members: &Membership, retries: u32) -> Option<Layout> {
        self.inner.layout(members, retries)
    }

    fn routine(&self, call: &Call) -> Arc<Routine> {
        let mut routines = self.routines.lock();
        if routines.len() >= CACHED {
            routines.clear();
        }
        let key = (Arc::as_ptr(call.members) as usize, call.operation, call.role);
        routines
            .entry(key)
            .or_insert_with(|| (Arc::downgrade(call.members), self.inner.routine(call)))
            .1
            .clone()
    }

    fn probes(&self) -> bool {
        self.inner.probes()
    }

    fn pays_for_arenas(&self) -> bool {
        self.inner.pays_for_arenas()
    }

    fn reservations(&self, seat: &Seat, moment: Moment) -> Vec<Reservation> {
        self.inner.reservations(seat, moment)
    }
}
