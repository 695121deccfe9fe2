//! What each of NCCL's events changes. Only a program's own thread ever takes a lock here.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::abi::{self, Descriptor, event, text};
use crate::allocations::{self, Owner};
use crate::calls::Shape;
use crate::communicators::{self, LAUNCHES};
use crate::handle::{Handle, Kind};
use crate::{graphs, python};

/// Finding a line takes Python's lock, so it is done only for the first call of each shape, and only this often.
const MOST_SITES: u64 = 1024;
/// NCCL names a transfer's peer only when it launches it.
const UNKNOWN_PEER: i32 = -1;
const SEEN_ENTRIES: usize = 1 << 14;

static SITES: Mutex<BTreeMap<u64, &'static str>> = Mutex::new(BTreeMap::new());

/// NCCL also delivers the events that these are part of.
pub fn mask() -> u64 {
    let channels = if graphs::wants_channels() { event::KERNEL_CHANNEL } else { 0 };
    event::COLLECTIVE | event::TRANSFER | event::PROXY_STEP | channels
}

/// The line that first made a call of this shape on this communicator.
pub fn site_of(shape: &Shape, communicator_id: u64) -> &'static str {
    SITES.lock().get(&shape.site_key(communicator_id)).copied().unwrap_or_default()
}

fn note_site(key: u64) {
    static SEEN: [AtomicU64; SEEN_ENTRIES] = [const { AtomicU64::new(0) }; SEEN_ENTRIES];
    static LOOKS: AtomicU64 = AtomicU64::new(0);
    let is_new = SEEN[(key >> 40) as usize % SEEN_ENTRIES].swap(key, Relaxed) != key;
    if is_new && LOOKS.fetch_add(1, Relaxed) < MOST_SITES {
        let site = python::call_site();
        SITES.lock().entry(key).or_insert(site);
    }
}

thread_local! {
    /// The communicator of the first call in the group that this thread is making.
    static CALLING: Cell<Option<u16>> = const { Cell::new(None) };
}

/// The program has made a call, which NCCL has yet to connect for and to launch.
fn note_call(context: Handle, shape: Shape, is_captured: bool) -> Option<Handle> {
    let communicator = communicators::get(context.communicator)?;
    allocations::set_owner(Owner::Communicator(communicator.account.load(Relaxed)));
    note_site(shape.site_key(communicator.id.load(Relaxed)));
    if is_captured {
        // NCCL's count of a channel's work falls behind when replays and eager calls are mixed.
        communicator.calls.may_run_ahead.store(true, Relaxed);
    } else if CALLING.get().is_none() {
        CALLING.set(Some(context.communicator));
        communicator.calls.set_connecting(Some(shape));
    }
    Some(Handle { kind: graphs::note_call(is_captured), ..context })
}

/// Returns a handle if the event has states or parts that matter.
///
/// # Safety
/// The descriptor is NCCL's.
pub unsafe fn start(
    context: Handle,
    parent: Option<Handle>,
    descriptor: &Descriptor,
) -> Option<Handle> {
    // A proxy that several communicators share has only the first one's context.
    let is_part = |parent: &Handle| matches!(parent.kind, Kind::Call | Kind::Send);
    let communicator = communicators::get(parent.filter(is_part).unwrap_or(context).communicator)?;
    let child_of = |kind| parent.filter(|parent| parent.kind == kind);
    let call = |shape, channels| {
        // Only ranks with network traffic announce such replays, so their counts would differ.
        if child_of(Kind::SkippedCall).is_some() {
            return None;
        }
        let reports_channels = child_of(Kind::CallWithoutChannels).is_none();
        let channels = if reports_channels { u8::max(channels, 1) } else { 0 };
        let number = communicator.calls.add(shape, channels)?;
        Some(Handle { kind: Kind::Call, number, ..context })
    };
    // SAFETY: the event's type says which of the union's fields it has, and their strings are NCCL's constants.
    unsafe {
        match descriptor.kind {
            event::GROUP_API => Some(Handle { kind: Kind::Api, ..context }),
            event::COLLECTIVE_API => {
                let body = descriptor.body.collective_api;
                let shape =
                    Shape::new(text(body.function), text(body.data_type), body.count, body.root)?;
                note_call(context, shape, body.is_captured != 0)
            }
            event::TRANSFER_API => {
                let body = descriptor.body.transfer_api;
                let shape = Shape::new(
                    text(body.function),
                    text(body.data_type),
                    body.count,
                    UNKNOWN_PEER,
                )?;
                note_call(context, shape, body.is_captured != 0)
            }
            // NCCL 2.27 leaves out the calls of a group that has no handle.
            event::GROUP => {
                communicator.calls.start_launch(LAUNCHES.fetch_add(1, Relaxed) + 1);
                Some(context)
            }
            event::COLLECTIVE => {
                let body = descriptor.body.collective;
                let shape =
                    Shape::new(text(body.function), text(body.data_type), body.count, body.root)?;
                call(shape.with_method(text(body.algorithm), text(body.protocol)), body.channels)
            }
            event::TRANSFER => {
                let body = descriptor.body.transfer;
                let shape =
                    Shape::new(text(body.function), text(body.data_type), body.count, body.peer)?;
                // NCCL's host does not count a rank's copy to itself, so channels report early from then on.
                let is_to_itself = shape.peer == communicator.rank.load(Relaxed);
                communicator.calls.may_run_ahead.fetch_or(is_to_itself, Relaxed);
                (!is_to_itself && body.count > 0).then(|| call(shape, body.channels))?
            }
            event::KERNEL_CHANNEL => {
                let call = child_of(Kind::Call)?;
                let abi::KernelChannel { channel, nanoseconds } = descriptor.body.channel;
                communicator.calls.start_channel(call.number, channel, nanoseconds)?;
                Some(Handle { kind: Kind::Channel, channel, ..call })
            }
            event::PROXY_OP => {
                let body = descriptor.body.proxy_op;
                // A proxy may work for another process, whose handles mean nothing here.
                let is_own = body.process as u32 == ringwright_os::process::process_id();
                let call = child_of(Kind::Call).filter(|_| is_own && body.is_send != 0)?;
                Some(Handle { kind: Kind::Send, number: body.peer as u32, ..call })
            }
            event::PROXY_STEP => {
                child_of(Kind::Send).map(|send| Handle { kind: Kind::SendStep, ..send })
            }
            _ => None,
        }
    }
}

pub fn record_state(handle: Handle, state: c_int, argument: Option<u64>) -> Option<()> {
    let communicator = communicators::get(handle.communicator)?;
    match (handle.kind, state) {
        (Kind::Channel, abi::CHANNEL_HAS_ENDED) => communicator.calls.end_channel(
            handle.number,
            handle.channel,
            argument?,
            communicator.ranks.load(Relaxed),
        ),
        (Kind::SendStep, abi::STEP_IS_SENT) => {
            let sends = communicator.sends_to(handle.number);
            sends.peer.store(handle.number, Relaxed);
            sends.posted.fetch_add(1, Relaxed);
            Some(())
        }
        _ => None,
    }
}

pub fn stop(handle: Handle) -> Option<()> {
    match handle.kind {
        Kind::SendStep => {
            communicators::get(handle.communicator)?
                .sends_to(handle.number)
                .delivered
                .fetch_add(1, Relaxed);
        }
        Kind::Api => communicators::get(CALLING.take()?)?.calls.set_connecting(None),
        _ => {}
    }
    Some(())
}
