//! The operations that a communicator carries out.

use std::sync::Arc;

use ringwright_engine::arithmetic::Factor;
use ringwright_engine::comm::{CollArgs, Overlap, P2pArgs};
use ringwright_types::operation::{Collective, DataType, Operation, ReduceOp};
use ringwright_types::{Address, require};

use crate::stream::Resource;
use crate::{Element, Result, Slice};

/// How the ranks' elements are combined.
///
/// Integers wrap. Floats narrower than `f32` are combined in `f32` within a step. NaN propagates
/// through every operation, `Min` and `Max` too, and -0 is less than +0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op<T> {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum over the number of ranks; for integers, rounded towards zero.
    Avg,
    /// The sum after each rank has multiplied its input by its own factor.
    PreMulSum(T),
}

#[derive(Clone, Copy)]
struct Span<'a> {
    resource: &'a Arc<Resource>,
    address: Address,
    len: u64,
}

impl<'a> Span<'a> {
    fn of<T: Element>(slice: impl Into<Slice<'a, T>>) -> Self {
        let slice = slice.into();
        Self { resource: slice.resource, address: slice.address, len: slice.len() as u64 }
    }
}

enum Kind<'a> {
    Collective { collective: Collective, op: ReduceOp, factor: u64, root: u32 },
    Transfer { is_send: bool, peer: u32 },
    Uneven { send_counts: &'a [usize], receive_counts: &'a [usize] },
}

/// One rank's side of an operation. All ranks make the same calls in the same order.
///
/// A call is in place when its smaller buffer is this rank's block of the larger one, or when the
/// two are the same. Any other overlap is an error. A buffer that only the root uses is ignored on
/// other ranks, and may be empty there.
pub struct Call<'a> {
    kind: Kind<'a>,
    data_type: DataType,
    input: Option<Span<'a>>,
    output: Option<Span<'a>>,
}

macro_rules! collectives {
    ($($(#[$doc:meta])* $name:ident = $collective:ident($($op:ident)? $(; $root:ident)?);)+) => {$(
        $(#[$doc])*
        pub fn $name<T: Element>(
            input: impl Into<Slice<'a, T>>,
            output: impl Into<Slice<'a, T>>,
            $($op: Op<T>,)?
            $($root: u32,)?
        ) -> Self {
            let (op, factor) = None::<Op<T>>$(.or(Some($op)))?.map_or((ReduceOp::Sum, 0), Op::lower);
            let root = None$(.or(Some($root)))?.unwrap_or(0);
            Self::new(Kind::Collective { collective: Collective::$collective, op, factor, root }, input, output)
        }
    )+};
}

impl<T: Element> Op<T> {
    fn lower(self) -> (ReduceOp, u64) {
        match self {
            Self::Sum => (ReduceOp::Sum, 0),
            Self::Prod => (ReduceOp::Prod, 0),
            Self::Min => (ReduceOp::Min, 0),
            Self::Max => (ReduceOp::Max, 0),
            Self::Avg => (ReduceOp::Avg, 0),
            Self::PreMulSum(factor) => {
                let mut word = [0; 8];
                word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&factor));
                (ReduceOp::PreMulSum, u64::from_le_bytes(word))
            }
        }
    }
}

impl<'a> Call<'a> {
    fn new<T: Element>(
        kind: Kind<'a>,
        input: impl Into<Slice<'a, T>>,
        output: impl Into<Slice<'a, T>>,
    ) -> Self {
        Self {
            kind,
            data_type: T::TYPE,
            input: Some(Span::of(input)),
            output: Some(Span::of(output)),
        }
    }

    collectives! {
        /// Every rank gets the reduction of all inputs, bit for bit the same.
        all_reduce = AllReduce(op);
        /// Rank `r` gets block `r` of the reduction of all inputs.
        reduce_scatter = ReduceScatter(op);
        /// Block `r` of every output is the input of rank `r`.
        all_gather = AllGather();
        /// Block `r` of this rank's output is this rank's block of the input of rank `r`.
        all_to_all = AllToAll();
        /// Every rank gets the root's input.
        broadcast = Broadcast(; root);
        /// The root gets the reduction of all inputs.
        reduce = Reduce(op; root);
        /// Block `r` of the root's output is the input of rank `r`.
        gather = Gather(; root);
        /// Rank `r` gets block `r` of the root's input.
        scatter = Scatter(; root);
    }

    /// All-to-all with adjacent blocks of the given lengths, one for each rank. Not in place.
    pub fn all_to_all_v<T: Element>(
        input: impl Into<Slice<'a, T>>,
        send_counts: &'a [usize],
        output: impl Into<Slice<'a, T>>,
        receive_counts: &'a [usize],
    ) -> Self {
        Self::new(Kind::Uneven { send_counts, receive_counts }, input, output)
    }

    /// The first name of [`Self::all_to_all_v`].
    #[deprecated(note = "use `all_to_all_v`")]
    pub fn all_to_all_uneven<T: Element>(
        input: impl Into<Slice<'a, T>>,
        send_counts: &'a [usize],
        output: impl Into<Slice<'a, T>>,
        receive_counts: &'a [usize],
    ) -> Self {
        Self::all_to_all_v(input, send_counts, output, receive_counts)
    }

    /// No rank's stream gets past this until every rank's has reached it.
    pub fn barrier() -> Self {
        let kind = Kind::Collective {
            collective: Collective::Barrier,
            op: ReduceOp::Sum,
            factor: 0,
            root: 0,
        };
        Self { kind, data_type: DataType::U8, input: None, output: None }
    }

    /// Sends to `peer`, and waits for its receive. Ranks that send to each other group their calls.
    pub fn send<T: Element>(input: impl Into<Slice<'a, T>>, peer: u32) -> Self {
        Self {
            kind: Kind::Transfer { is_send: true, peer },
            data_type: T::TYPE,
            input: Some(Span::of(input)),
            output: None,
        }
    }

    /// Receives from `peer`, which sends as many elements of the same type.
    pub fn recv<T: Element>(output: impl Into<Slice<'a, T>>, peer: u32) -> Self {
        Self {
            kind: Kind::Transfer { is_send: false, peer },
            data_type: T::TYPE,
            input: None,
            output: Some(Span::of(output)),
        }
    }
}

/// Calls in the engine's terms.
#[derive(Default)]
pub(crate) struct Lowered<'a> {
    pub resources: Vec<&'a Arc<Resource>>,
    pub collectives: Vec<CollArgs>,
    pub transfers: Vec<P2pArgs>,
}

impl<'a> Lowered<'a> {
    pub fn add(&mut self, call: Call<'a>, rank: u32, ranks: u32) -> Result<()> {
        let Call { kind, data_type, input, output } = call;
        self.resources.extend(input.iter().chain(&output).map(|span| span.resource));
        let [(input, reads), (output, writes)] =
            [input, output].map(|span| span.map_or((0, 0), |s| (s.address, s.len)));
        match kind {
            Kind::Transfer { is_send, peer } => {
                let (address, count) = if is_send { (input, reads) } else { (output, writes) };
                self.transfers.push(P2pArgs { is_send, peer, address, count, data_type });
            }
            Kind::Uneven { send_counts, receive_counts } => {
                for (is_send, counts, mut address, len) in
                    [(true, send_counts, input, reads), (false, receive_counts, output, writes)]
                {
                    require!(
                        counts.len() == ranks as usize,
                        "{} counts are given for {ranks} ranks",
                        counts.len()
                    );
                    let total: u128 = counts.iter().map(|&count| count as u128).sum();
                    require!(
                        total == len.into(),
                        "the counts add up to {total}, but the buffer has {len} elements"
                    );
                    for (peer, &count) in (0..).zip(counts) {
                        self.transfers.push(P2pArgs {
                            is_send,
                            peer,
                            address,
                            count: count as u64,
                            data_type,
                        });
                        address += count as u64 * data_type.bytes();
                    }
                }
            }
            Kind::Collective { collective, op, factor, root } => {
                let count = match collective {
                    Collective::AllToAll => reads / u64::from(ranks),
                    Collective::ReduceScatter | Collective::Scatter | Collective::Broadcast => {
                        writes
                    }
                    _ => reads,
                };
                let operation = Operation { collective, count, data_type, op, root };
                operation.validate(ranks)?;
                let needs =
                    [operation.input_bytes(rank, ranks), operation.output_bytes(rank, ranks)]
                        .map(|bytes| bytes / data_type.bytes());
                let ignored = |needed: u64| needed == 0 && collective.has_root() && rank != root;
                for (name, has, needed) in
                    [("input", reads, needs[0]), ("output", writes, needs[1])]
                {
                    require!(
                        has == needed || ignored(needed),
                        "{operation} on {ranks} ranks needs an {name} of {needed} elements, not {has}"
                    );
                }
                let arguments = CollArgs::new(operation, input, output, Factor::Bits(factor));
                require!(
                    arguments.overlap(rank, ranks) != Overlap::Other,
                    "the buffers of {operation} overlap, but not as an in-place call lays them out"
                );
                self.collectives.push(arguments);
            }
        }
        Ok(())
    }

    /// A safe interface cannot leave the result of such a group undefined, as NCCL does.
    pub fn check_receives(&self) -> Result<()> {
        let range = |each: &P2pArgs| each.address..each.address + each.operation().block_bytes();
        let mut transfers: Vec<_> = self.transfers.iter().filter(|each| each.count > 0).collect();
        transfers.sort_unstable_by_key(|each| each.address);
        let mut end_of_all = 0;
        let mut end_of_receives = 0;
        for transfer in transfers {
            let range = range(transfer);
            let end_of_others = if transfer.is_send { end_of_receives } else { end_of_all };
            require!(
                range.start >= end_of_others,
                "a receive overlaps another buffer of its group"
            );
            end_of_all = end_of_all.max(range.end);
            if !transfer.is_send {
                end_of_receives = range.end;
            }
        }
        Ok(())
    }
}
