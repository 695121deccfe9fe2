//! The arithmetic of one op, in portable code. GPU kernels match it bit for bit.

pub mod float;
mod number;

use std::ops::Range;

use number::{Format, Number};
use ringwright_types::operation::{DataType, Operation, ReduceOp};
use ringwright_types::{Address, Rank};

use crate::plan::{BufferKind, BufferRef, ReduceCopy};

/// Calls `$function::<Format, BYTES>` for the format of a data type.
macro_rules! for_type {
    ($type:expr, $function:ident $(<$more:tt>)? ($($argument:expr),*)) => {
        match $type {
            DataType::I8 => $function::<number::I8, 1 $(, $more)?>($($argument),*),
            DataType::U8 => $function::<number::U8, 1 $(, $more)?>($($argument),*),
            DataType::I32 => $function::<number::I32, 4 $(, $more)?>($($argument),*),
            DataType::U32 => $function::<number::U32, 4 $(, $more)?>($($argument),*),
            DataType::I64 => $function::<number::I64, 8 $(, $more)?>($($argument),*),
            DataType::U64 => $function::<number::U64, 8 $(, $more)?>($($argument),*),
            DataType::F16 => $function::<number::Half, 2 $(, $more)?>($($argument),*),
            DataType::Bf16 => $function::<number::Bf16, 2 $(, $more)?>($($argument),*),
            DataType::F32 => $function::<number::F32, 4 $(, $more)?>($($argument),*),
            DataType::F64 => $function::<number::F64, 8 $(, $more)?>($($argument),*),
            DataType::F8E4M3 => $function::<number::F8E4M3, 1 $(, $more)?>($($argument),*),
            DataType::F8E5M2 => $function::<number::F8E5M2, 1 $(, $more)?>($($argument),*),
        }
    };
}

/// The bits of the element nearest to `value`, in the low end of the word.
pub fn element_bits(data_type: DataType, value: f64) -> u64 {
    fn encode<F: Format<N>, const N: usize>(value: f64) -> u64 {
        let mut word = [0; 8];
        word[..N].copy_from_slice(&F::store(Number::from_f64(value)));
        u64::from_le_bytes(word)
    }
    for_type!(data_type, encode(value))
}

fn accumulator_bits<F: Format<N>, const N: usize>(element: u64) -> u64 {
    F::load(std::array::from_fn(|byte| element.to_le_bytes()[byte])).to_low_bits()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedOp {
    Sum,
    Prod,
    Min,
    Max,
}

/// How an operation's ops treat elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    pub data_type: DataType,
    pub op: RedOp,
    /// A factor for the rank's own input, as an accumulator's bits. Products round to the type.
    pub scale: Option<u64>,
    /// Whether `scale` is instead the address of an element, which is read when the op runs.
    /// Only the kernels of CUDA and HIP do that.
    pub is_scale_in_memory: bool,
    /// What the op that completes an element divides it by.
    pub divisor: Option<f64>,
}

impl Reduction {
    /// `rounds_partial_sums` says that the algorithm stores sums of several ranks on the way.
    pub fn new(operation: &Operation, ranks: u32, rounds_partial_sums: bool) -> Self {
        let data_type = operation.data_type;
        let plain =
            |op| Self { data_type, op, scale: None, is_scale_in_memory: false, divisor: None };
        let overflows_early =
            matches!(data_type, DataType::F16 | DataType::F8E4M3 | DataType::F8E5M2);
        match operation.op {
            ReduceOp::Sum | ReduceOp::PreMulSum => plain(RedOp::Sum),
            ReduceOp::Prod => plain(RedOp::Prod),
            ReduceOp::Min => plain(RedOp::Min),
            ReduceOp::Max => plain(RedOp::Max),
            ReduceOp::Avg if ranks == 1 => plain(RedOp::Sum),
            // Scaling by a power of two is exact, and keeps every partial sum in range.
            ReduceOp::Avg if rounds_partial_sums && overflows_early => {
                let shrink = 1.0 / ranks.next_power_of_two() as f32;
                Self {
                    scale: Some(shrink.to_bits().into()),
                    divisor: Some(f64::from(ranks) * f64::from(shrink)),
                    ..plain(RedOp::Sum)
                }
            }
            ReduceOp::Avg => Self { divisor: Some(ranks.into()), ..plain(RedOp::Sum) },
        }
    }

    /// Multiplies this rank's input by `factor`.
    pub fn premultiplied(self, factor: Factor) -> Self {
        match factor {
            Factor::Bits(bits) => {
                Self { scale: Some(for_type!(self.data_type, accumulator_bits(bits))), ..self }
            }
            Factor::At(address) => Self { scale: Some(address), is_scale_in_memory: true, ..self },
        }
    }
}

/// The element by which a pre-multiplied sum multiplies a rank's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Bits(u64),
    /// In the memory of a CUDA or HIP device.
    At(Address),
}

/// One reduce-copy's operands. Destinations may be the very bytes of a source, but overlap none partly.
pub trait Operands {
    fn source(&self, index: usize, bytes: Range<usize>) -> &[u8];
    /// Stores `data` at `offset` in every destination.
    fn store(&mut self, offset: usize, data: &[u8]);
}

/// What one reduce-copy computes.
#[derive(Clone, Copy, Debug)]
pub struct ReduceCopyArgs {
    pub reduction: Reduction,
    pub bytes: u64,
    pub sources: usize,
    /// The source that is this rank's own input, if any.
    pub own_input: Option<usize>,
    /// Whether this reduce-copy completes the reduction.
    pub is_last_reduction: bool,
}

impl ReduceCopyArgs {
    /// For a reduce-copy of `rank`'s.
    #[inline]
    pub fn of(each: &ReduceCopy, sources: &[BufferRef], reduction: Reduction, rank: Rank) -> Self {
        let own_input = sources
            .iter()
            .position(|buffer| buffer.rank == rank && buffer.kind == BufferKind::Input);
        Self {
            reduction,
            bytes: each.bytes,
            sources: sources.len(),
            own_input,
            is_last_reduction: each.is_last_reduction,
        }
    }

    /// Whether the destinations get the source's bytes unchanged.
    pub fn is_copy(&self) -> bool {
        self.sources == 1
            && (self.reduction.scale.is_none() || self.own_input.is_none())
            && (self.reduction.divisor.is_none() || !self.is_last_reduction)
    }

    /// Reduces the sources from first to last. Always inlined, so that a caller compiled for wider
    /// vectors gets them.
    #[inline(always)]
    pub fn apply(&self, operands: &mut impl Operands) {
        for_type!(self.reduction.data_type, reduce<512>(self, operands))
    }

    /// Like [`Self::apply`], and quicker for a few elements, as it has less to clear.
    pub fn apply_to_few(&self, operands: &mut impl Operands) {
        for_type!(self.reduction.data_type, reduce<16>(self, operands))
    }
}

/// Handles `BATCH` elements at a time, so that the accumulators stay in the first-level cache.
#[inline(always)]
fn reduce<F: Format<N>, const N: usize, const BATCH: usize>(
    args: &ReduceCopyArgs,
    operands: &mut impl Operands,
) {
    let Reduction { op, scale, divisor, .. } = args.reduction;
    let mut totals = [F::Accumulator::default(); BATCH];
    let mut stored = [[0; N]; BATCH];
    for start in (0..args.bytes as usize).step_by(BATCH * N) {
        let bytes = start..(start + BATCH * N).min(args.bytes as usize);
        let totals = &mut totals[..bytes.len() / N];
        let stored = &mut stored[..bytes.len() / N];
        for index in 0..args.sources {
            let mut source = operands.source(index, bytes.clone()).as_chunks::<N>().0;
            if let Some(scale) = scale
                && args.own_input == Some(index)
            {
                let scale = Number::from_low_bits(scale);
                for (scaled, &element) in stored.iter_mut().zip(source) {
                    *scaled = F::store(F::load(element).multiply(scale));
                }
                source = stored;
            }
            match op {
                _ if index == 0 => accumulate::<F, N>(totals, source, |_, first| first),
                RedOp::Sum => accumulate::<F, N>(totals, source, Number::add),
                RedOp::Prod => accumulate::<F, N>(totals, source, Number::multiply),
                RedOp::Min => accumulate::<F, N>(totals, source, Number::least),
                RedOp::Max => accumulate::<F, N>(totals, source, Number::greatest),
            }
        }
        if let Some(divisor) = divisor
            && args.is_last_reduction
        {
            for total in totals.iter_mut() {
                *total = total.divide(divisor);
            }
        }
        for (element, &total) in stored.iter_mut().zip(totals.iter()) {
            *element = F::store(total);
        }
        operands.store(start, stored.as_flattened());
    }
}

#[inline(always)]
fn accumulate<F: Format<N>, const N: usize>(
    totals: &mut [F::Accumulator],
    source: &[[u8; N]],
    combine: impl Fn(F::Accumulator, F::Accumulator) -> F::Accumulator,
) {
    for (total, &element) in totals.iter_mut().zip(source) {
        *total = combine(*total, F::load(element));
    }
}

impl ReduceCopyArgs {
    /// The reduce-copy's result for sources held in ordinary memory.
    pub fn evaluate(&self, mut sources: Vec<Vec<u8>>) -> Vec<u8> {
        struct Held(Vec<Vec<u8>>);

        impl Operands for Held {
            fn source(&self, index: usize, bytes: Range<usize>) -> &[u8] {
                &self.0[index][bytes]
            }

            fn store(&mut self, offset: usize, data: &[u8]) {
                self.0[0][offset..][..data.len()].copy_from_slice(data);
            }
        }

        if !self.is_copy() {
            let mut held = Held(sources);
            self.apply(&mut held);
            sources = held.0;
        }
        sources.swap_remove(0)
    }
}
