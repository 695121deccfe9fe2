//! oneCCL's cache of peers' opened buffers, which outlives them (uxlfoundation/oneCCL 212; 2021.17).
//!
//! An allocator hands a freed address out again for the same size. The simulator's never does, so
//! here the size stands for the address by which the cache finds a mapping.

use ringwright_types::Address;
use rustc_hash::FxHashMap;

use super::{Defect, Launching, Symptom};

/// By comm buffer and size, the buffer that peers have mapped.
#[derive(Default)]
pub struct StaleMappings(FxHashMap<(Address, u64), Address>);

impl Defect for StaleMappings {
    fn on_launch(&mut self, &Launching { launch, memory, .. }: &Launching) -> Option<Symptom> {
        let comm = launch.dev_comm;
        let (buffer, bytes) = memory.device_block(launch.works[0].input)?;
        let is_mapped = !comm.comm_topology.topology.one_process
            && comm.comm_topology.local_ranks(comm.rank).len() > 1;
        let cached = *self.0.entry((comm.own().comm_buffer, bytes)).or_insert(buffer);
        (is_mapped && memory.device_block(cached).is_none()).then(|| Symptom {
            cause: "the buffer was freed and allocated again, but peers use their cached mapping of \
                    the old one: the GPU faults, and the library waits for an event that never comes"
                .into(),
            remedies: &["Set CCL_ZE_CACHE_OPEN_IPC_HANDLES=0.", "Keep communication buffers allocated."],
        })
    }
}
