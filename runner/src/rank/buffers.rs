//! The buffers on which a site's calls work. They hold test data, and are not on the ledger.

use std::sync::Arc;

use ringwright_engine::comm::{CollArgs, Context, P2pArgs};
use ringwright_engine::hal::BenchOp;
use ringwright_engine::memory::Allocation;
use ringwright_engine::protocol::MemoryKind;
use ringwright_types::operation::{Collective, Operation};
use ringwright_types::units::MIB;
use ringwright_types::{Address, Result};
use ringwright_workloads::{Call, CallSite, GroupPlace};

use super::pattern;

/// Made-up addresses start here, far from the simulator's own.
const NOWHERE: Address = 1 << 55;

/// Where test data lives, if there is any.
#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    /// Only the simulator can work without bytes.
    None,
    In(MemoryKind),
}

/// A site's calls in the engine's terms.
#[derive(Default)]
pub struct Prepared {
    pub collectives: Vec<CollArgs>,
    pub transfers: Vec<P2pArgs>,
    checks: Vec<OutputCheck>,
    memory: Vec<Allocation>,
    /// Without data, how many addresses have been made up.
    pretended: u64,
}

/// An output, and the buffer that holds what it should be.
struct OutputCheck {
    actual: Address,
    expected: Address,
    elements: u64,
    element_bytes: u64,
}

/// Bytes of a rank's input and output.
fn extents(call: &Call, place: GroupPlace) -> (u64, u64) {
    let operation = call.operation(place.ranks);
    let (to, from) = call.peers(place);
    match operation.collective {
        Collective::SendRecv => (to.map_or(0, |_| call.size), from.map_or(0, |_| call.size)),
        _ => (
            operation.input_bytes(place.rank, place.ranks),
            operation.output_bytes(place.rank, place.ranks),
        ),
    }
}

/// The memory that [`Prepared::new`] takes for real data.
pub fn bytes_needed(site: &CallSite, place: GroupPlace) -> u64 {
    site.calls
        .iter()
        .map(|call| extents(call, place))
        .map(|(reads, writes)| reads + 2 * writes)
        .sum()
}

/// Writes `bytes` of a repeating pattern, starting `skip` bytes into it.
///
/// # Safety
/// The range must lie in one of the device's allocations, which no kernel is using.
unsafe fn fill(
    context: &Context,
    address: Address,
    bytes: u64,
    period: &[u8],
    skip: u64,
) -> Result<()> {
    let mut rotated = period.to_vec();
    rotated.rotate_left((skip % period.len() as u64) as usize);
    let periods = bytes.min(8 * MIB).div_ceil(period.len() as u64).max(1);
    let piece = rotated.repeat(periods as usize);
    for offset in (0..bytes).step_by(piece.len()) {
        let length = piece.len().min((bytes - offset) as usize);
        // SAFETY: The write ends within the caller's range.
        unsafe { context.device.allocator().write(address + offset, &piece[..length]) }?;
    }
    Ok(())
}

impl Prepared {
    pub fn new(
        context: &Arc<Context>,
        site: &CallSite,
        place: GroupPlace,
        data: Data,
    ) -> Result<Self> {
        let mut prepared = Self::default();
        for call in site.calls.iter() {
            prepared.add(context, call, place, data)?;
        }
        Ok(prepared)
    }

    fn reserve(&mut self, context: &Arc<Context>, bytes: u64, data: Data) -> Result<Address> {
        let Data::In(kind) = data else {
            let address = NOWHERE + self.pretended;
            self.pretended = (self.pretended + bytes.next_multiple_of(256)) % (NOWHERE / 2);
            return Ok(address);
        };
        let allocation = context.memory.allocate_unlisted(bytes, kind)?;
        let address = allocation.address();
        self.memory.push(allocation);
        Ok(address)
    }

    fn add(
        &mut self,
        context: &Arc<Context>,
        call: &Call,
        place: GroupPlace,
        data: Data,
    ) -> Result<()> {
        let operation = call.operation(place.ranks);
        let (reads, writes) = extents(call, place);
        let (to, from) = call.peers(place);
        let Operation { count, data_type, collective, .. } = operation;
        let (input, output) = if call.in_place && collective != Collective::SendRecv {
            let start = self.reserve(context, call.size, data)?;
            let offsets = operation.in_place_offsets(place.rank);
            (start + offsets.0, start + offsets.1)
        } else {
            (self.reserve(context, reads, data)?, self.reserve(context, writes, data)?)
        };
        if collective == Collective::SendRecv {
            for (is_send, peer, address) in [(true, to, input), (false, from, output)] {
                if let Some(peer) = peer {
                    self.transfers.push(P2pArgs { is_send, peer, address, count, data_type });
                }
            }
        } else {
            self.collectives.reserve_exact(usize::from(self.collectives.is_empty()));
            self.collectives.push(CollArgs::new(
                operation,
                input,
                output,
                pattern::factor(&operation),
            ));
        }
        if data == Data::None {
            return Ok(());
        }

        let expected = self.reserve(context, writes, data)?;
        let block = operation.block_bytes();
        let skip = if collective.splits_input() { u64::from(place.rank) * block } else { 0 };
        for number in 0..writes.checked_div(block).unwrap_or(0) {
            let right = pattern::result(&operation, number as u32, from, place.ranks);
            let poison: Vec<u8> = right.iter().map(|byte| !byte).collect();
            // SAFETY: Both buffers have just been allocated with `writes` bytes.
            unsafe {
                fill(context, expected + number * block, block, &right, skip)?;
                fill(context, output + number * block, block, &poison, skip)?;
            }
        }
        let own = pattern::input(&operation, place.rank, place.ranks);
        // SAFETY: The input has just been allocated with `reads` bytes.
        unsafe { fill(context, input, reads, &own, 0) }?;
        if writes > 0 {
            let element_bytes = data_type.bytes();
            let elements = writes / element_bytes;
            self.checks.push(OutputCheck { actual: output, expected, elements, element_bytes });
        }
        Ok(())
    }

    /// The commands that add the wrong elements of each output to the word at `wrong`.
    pub fn verifications(&self, wrong: Address) -> impl Iterator<Item = BenchOp> {
        let verify = move |&OutputCheck { actual, expected, elements, element_bytes }| {
            BenchOp::Verify { actual, expected, elements, element_bytes, wrong }
        };
        self.checks.iter().map(verify)
    }
}
