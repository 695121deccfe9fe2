//! The host's access to a work queue. The engine's `protocol::work_queue` describes the protocol.

use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_engine::arithmetic::{RedOp, ReduceCopyArgs, Reduction};
use ringwright_engine::plan::MAX_FAN;
use ringwright_engine::protocol::WorkQueueLayout;
use ringwright_engine::protocol::work_queue::{HEARTBEAT, ITEM_PHASE, LAUNCH_ID, PHASE, TIMED_OUT};
use ringwright_types::Address;
use ringwright_types::operation::DataType;

use crate::kernel_abi::{NONE, WorkItemHeader};
use crate::raw::{self, Addresses};

const HEADER_WORDS: usize = size_of::<WorkItemHeader>() / 8;

#[derive(Clone, Copy)]
pub struct WorkQueue {
    address: Address,
    pub layout: WorkQueueLayout,
}

/// One worker's place for a piece of a reduce-copy.
#[derive(Clone, Copy)]
pub struct WorkItem(Address);

impl WorkQueue {
    /// # Safety
    /// `address` starts `layout.bytes()` of host memory that outlives all use of this value, of its
    /// copies and of its items.
    pub unsafe fn new(address: Address, layout: WorkQueueLayout) -> Self {
        Self { address, layout }
    }

    fn header_word(&self, offset: u64) -> &AtomicU64 {
        debug_assert!(offset < WorkQueueLayout::item(0));
        // SAFETY: the offsets that this module passes are in the queue's header.
        unsafe { raw::word(self.address + offset) }
    }

    /// What a stream does when it reaches a launch.
    pub fn post_launch_id(&self, launch_id: u64) {
        self.header_word(PHASE).store(0, Ordering::Release);
        self.header_word(LAUNCH_ID).store(launch_id, Ordering::SeqCst);
    }

    pub fn launch_id(&self) -> u64 {
        self.header_word(LAUNCH_ID).load(Ordering::Acquire)
    }

    pub fn clear_launch_id(&self) {
        self.header_word(LAUNCH_ID).store(0, Ordering::Release);
    }

    pub fn has_timed_out(&self) -> bool {
        self.header_word(TIMED_OUT).load(Ordering::Acquire) != 0
    }

    pub fn advance_heartbeat(&self) {
        self.header_word(HEARTBEAT).fetch_add(1, Ordering::Relaxed);
    }

    pub fn phase(&self) -> u64 {
        self.header_word(PHASE).load(Ordering::Acquire)
    }

    /// The workers' copies come last, since the next launch may be posted once they have left.
    pub fn set_phase(&self, phase: u64) {
        self.header_word(PHASE).store(phase, Ordering::Release);
        for worker in 0..self.layout.workers {
            self.item(worker).word(ITEM_PHASE as usize / 8).store(phase, Ordering::Release);
        }
    }

    pub fn item(&self, worker: u32) -> WorkItem {
        assert!(worker < self.layout.workers);
        WorkItem(self.address + WorkQueueLayout::item(worker))
    }
}

impl WorkItem {
    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index <= ITEM_PHASE as usize / 8);
        // SAFETY: the word is within the item, which is within a live queue.
        unsafe { raw::word(self.0 + 8 * index as u64) }
    }

    fn header(&self) -> WorkItemHeader {
        let words: [u64; HEADER_WORDS] =
            std::array::from_fn(|index| self.word(index).load(Ordering::Acquire));
        bytemuck::cast(words)
    }

    pub fn is_done(self) -> bool {
        self.word(0).load(Ordering::Acquire) == 0
    }

    pub fn finish(self) {
        self.word(0).store(0, Ordering::Release);
    }

    /// The header and the addresses of an item that is not done.
    pub fn bytes(&self) -> &[u8] {
        let header = self.header();
        let operands = (header.num_sources + header.num_destinations).min(2 * MAX_FAN);
        // SAFETY: the range is within the item, which only the caller's thread writes.
        unsafe { raw::bytes(self.0, 8 * (HEADER_WORDS as u64 + u64::from(operands))) }
    }

    pub fn write(self, args: &ReduceCopyArgs, operands: &Addresses) {
        for (index, &address) in operands.sources.iter().chain(&operands.destinations).enumerate() {
            self.word(HEADER_WORDS + index).store(address, Ordering::Relaxed);
        }
        let mut reduction = args.reduction;
        if !args.is_last_reduction {
            reduction.divisor = None;
        }
        let header = WorkItemHeader {
            num_sources: operands.sources.len() as u32,
            num_destinations: operands.destinations.len() as u32,
            bytes: args.bytes as u32,
            scaled_source: match (args.own_input, reduction.scale) {
                (Some(source), Some(_)) => source as u32,
                _ => NONE,
            },
            reduction: reduction.into(),
        };
        let words: [u64; HEADER_WORDS] = bytemuck::cast(header);
        // The first word starts the worker, so it goes last.
        for (index, word) in words.into_iter().enumerate().rev() {
            self.word(index).store(word, Ordering::Release);
        }
    }

    /// What `kernels/host_driven.cuh` reads, for the host. It is `None` while there is no work.
    pub fn read(self, operands: &mut Addresses) -> Option<ReduceCopyArgs> {
        let header = self.header();
        if header.num_sources == 0 {
            return None;
        }
        let address = |index| self.word(index).load(Ordering::Acquire);
        let first_destination = HEADER_WORDS + header.num_sources as usize;
        let end = first_destination + header.num_destinations as usize;
        operands.set(
            (HEADER_WORDS..first_destination).map(address),
            (first_destination..end).map(address),
        );
        let divisor = header.reduction.divisor;
        let reduction = Reduction {
            data_type: DataType::ALL[usize::from(header.reduction.data_type)],
            op: [RedOp::Sum, RedOp::Prod, RedOp::Min, RedOp::Max][usize::from(header.reduction.op)],
            scale: Some(header.reduction.scale),
            is_scale_in_memory: false,
            divisor: (divisor != 0.0).then_some(divisor),
        };
        Some(ReduceCopyArgs {
            reduction,
            bytes: header.bytes.into(),
            sources: header.num_sources as usize,
            own_input: (header.scaled_source != NONE).then_some(header.scaled_source as usize),
            is_last_reduction: true,
        })
    }
}
