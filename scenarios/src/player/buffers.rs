//! The buffers on which a site's calls work. They are the test rig's, not the workload's.

use std::sync::Arc;

use ringwright_engine::comm::{CollArgs, Context, P2pArgs};
use ringwright_engine::hal::BenchOp;
use ringwright_engine::memory::Allocation;
use ringwright_engine::protocol::MemoryKind;
use ringwright_types::operation::{Collective, Operation};
use ringwright_types::units::MIB;
use ringwright_types::{Address, Result};

use super::pattern;
use crate::scenario::{Call, Place, Site};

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
    /// Each output, what it should hold, its elements and their size.
    checks: Vec<(Address, Address, u64, u64)>,
    memory: Vec<Allocation>,
    /// Without data, how many addresses have been made up.
    pretended: u64,
}

/// Bytes of a rank's input and output.
fn extents(call: &Call, place: Place) -> (u64, u64) {
    let (operation, (to, from)) = (call.operation(place.ranks), call.peers(place));
    match operation.collective {
        Collective::SendRecv => (to.map_or(0, |_| call.size), from.map_or(0, |_| call.size)),
        _ => (
            operation.input_bytes(place.rank, place.ranks),
            operation.output_bytes(place.rank, place.ranks),
        ),
    }
}

/// The memory that [`Prepared::new`] takes for real data.
pub fn bytes_needed(site: &Site, place: Place) -> u64 {
    site.calls
        .iter()
        .map(|call| extents(call, place))
        .map(|(reads, writes)| reads + 2 * writes)
        .sum()
}

/// Writes `bytes` of a repeating pattern, starting `skip` bytes into it.
fn fill(context: &Context, address: Address, bytes: u64, period: &[u8], skip: u64) -> Result<()> {
    let mut turned = period.to_vec();
    turned.rotate_left((skip % period.len() as u64) as usize);
    let piece = turned.repeat(bytes.min(8 * MIB).div_ceil(period.len() as u64).max(1) as usize);
    let mut starts = (0..bytes).step_by(piece.len());
    starts.try_for_each(|at| unsafe {
        context
            .device
            .allocator()
            .write(address + at, &piece[..piece.len().min((bytes - at) as usize)])
    })
}

impl Prepared {
    pub fn new(context: &Arc<Context>, site: &Site, place: Place, data: Data) -> Result<Self> {
        let mut prepared = Self::default();
        site.calls.iter().try_for_each(|call| prepared.add(context, call, place, data))?;
        Ok(prepared)
    }

    fn reserve(&mut self, context: &Arc<Context>, bytes: u64, data: Data) -> Result<Address> {
        let Data::In(residence) = data else {
            let address = NOWHERE + self.pretended;
            self.pretended = (self.pretended + bytes.next_multiple_of(256)) % (NOWHERE / 2);
            return Ok(address);
        };
        let allocation = context.memory.allocate_unlisted(bytes, residence)?;
        let address = allocation.address();
        self.memory.push(allocation);
        Ok(address)
    }

    fn add(&mut self, context: &Arc<Context>, call: &Call, place: Place, data: Data) -> Result<()> {
        let (operation, (reads, writes), (to, from)) =
            (call.operation(place.ranks), extents(call, place), call.peers(place));
        let Operation { count, data_type, collective, .. } = operation;
        let (input, output) = if call.in_place && collective != Collective::SendRecv {
            let (start, offsets) =
                (self.reserve(context, call.size, data)?, operation.in_place_offsets(place.rank));
            (start + offsets.0, start + offsets.1)
        } else {
            (self.reserve(context, reads, data)?, self.reserve(context, writes, data)?)
        };
        if collective == Collective::SendRecv {
            let transfer = |outgoing, address| {
                move |peer| P2pArgs { is_send: outgoing, peer, address, count, data_type }
            };
            self.transfers.extend(
                to.map(transfer(true, input)).into_iter().chain(from.map(transfer(false, output))),
            );
        } else {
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

        let (expected, block) = (self.reserve(context, writes, data)?, operation.block_bytes());
        let skip = if collective.splits_input() { u64::from(place.rank) * block } else { 0 };
        for number in 0..writes.checked_div(block).unwrap_or(0) {
            let right = pattern::result(&operation, number as u32, from, place.ranks);
            let poison: Vec<u8> = right.iter().map(|byte| !byte).collect();
            fill(context, expected + number * block, block, &right, skip)?;
            fill(context, output + number * block, block, &poison, skip)?;
        }
        fill(context, input, reads, &pattern::input(&operation, place.rank, place.ranks), 0)?;
        self.checks.extend((writes > 0).then_some((
            output,
            expected,
            writes / data_type.bytes(),
            data_type.bytes(),
        )));
        Ok(())
    }

    /// The commands that add the wrong elements of each output to the word at `wrong`.
    pub fn verifications(&self, wrong: Address) -> impl Iterator<Item = BenchOp> {
        let verify = move |&(actual, expected, elements, element_bytes)| BenchOp::Verify {
            actual,
            expected,
            elements,
            element_bytes,
            wrong,
        };
        self.checks.iter().map(verify)
    }
}
