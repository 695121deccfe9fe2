//! Calls on untyped buffers.

use std::fmt;

use ringwright_engine::arithmetic::Factor;
use ringwright_engine::comm::{CollArgs, P2pArgs};
use ringwright_engine::hal::StreamId;
use ringwright_types::operation::{self, Operation};

use crate::Algorithm;

/// Defines a public copy of one of the engine's enums, so that either can grow without the other.
macro_rules! public_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "the names are the field's")]
        pub enum $name { $($variant),+ }

        impl $name {
            fn lower(self) -> operation::$name {
                match self { $(Self::$variant => operation::$name::$variant),+ }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.lower().fmt(f)
            }
        }
    };
}

public_enum! {
    /// A collective. [`crate::Call`] defines each.
    Collective { AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast, Reduce, Gather, Scatter }
}

public_enum! {
    /// The type of a buffer's elements.
    DataType { I8, U8, I32, U32, I64, U64, F16, Bf16, F32, F64, F8E4M3, F8E5M2 }
}

public_enum! {
    /// How elements are combined. [`crate::Op`] defines each.
    ReduceOp { Sum, Prod, Min, Max, Avg }
}

impl DataType {
    /// The size of an element.
    pub fn bytes(self) -> u64 {
        self.lower().bytes()
    }
}

/// One element of a call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scalar {
    /// Its bits, in the low end of the word.
    Bits(u64),
    /// Its address on the device, from which a GPU reads it when the call runs.
    At(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Args {
    Collective(CollArgs),
    Transfer(P2pArgs),
}

/// One rank's side of an operation. A setting that does not apply to the call is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Call(pub(super) Args);

impl Call {
    /// A collective with [`ReduceOp::Sum`] and root 0. As in NCCL, `count` is the number of elements
    /// in one rank's block.
    pub fn collective(
        collective: Collective,
        input: u64,
        output: u64,
        count: u64,
        data_type: DataType,
    ) -> Self {
        let operation = Operation::new(collective.lower(), count, data_type.lower());
        Self(Args::Collective(CollArgs::new(operation, input, output, Factor::Bits(0))))
    }

    /// Sends `count` elements to `peer`.
    pub fn send(address: u64, count: u64, data_type: DataType, peer: u32) -> Self {
        Self(Args::Transfer(P2pArgs {
            is_send: true,
            peer,
            address,
            count,
            data_type: data_type.lower(),
        }))
    }

    /// Receives `count` elements from `peer`.
    pub fn recv(address: u64, count: u64, data_type: DataType, peer: u32) -> Self {
        Self(Args::Transfer(P2pArgs {
            is_send: false,
            peer,
            address,
            count,
            data_type: data_type.lower(),
        }))
    }

    fn change(mut self, change: impl FnOnce(&mut CollArgs)) -> Self {
        if let Args::Collective(args) = &mut self.0 {
            change(args);
        }
        self
    }

    /// Sets how elements are combined.
    pub fn with_op(self, op: ReduceOp) -> Self {
        self.change(|args| args.operation = args.operation.with_op(op.lower()))
    }

    /// Sums the elements after this rank has multiplied its own by `factor`.
    pub fn with_pre_mul_sum(self, factor: Scalar) -> Self {
        self.change(|args| {
            args.operation = args.operation.with_op(operation::ReduceOp::PreMulSum);
            args.factor = match factor {
                Scalar::Bits(bits) => Factor::Bits(bits),
                Scalar::At(address) => Factor::At(address),
            };
        })
    }

    /// Sets the root.
    pub fn with_root(self, root: u32) -> Self {
        self.change(|args| args.operation = args.operation.with_root(root))
    }

    /// Limits the thread blocks of a collective. All ranks give the same limit.
    pub fn with_max_blocks(self, blocks: u32) -> Self {
        self.change(|args| args.max_blocks = blocks)
    }

    /// Sets a collective's algorithm. All ranks give the same one.
    pub fn with_algorithm(self, algorithm: Algorithm) -> Self {
        self.change(|args| args.algorithm = Some(algorithm))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Args::Collective(args) => args.operation.fmt(f),
            Args::Transfer(args) => args.operation().fmt(f),
        }
    }
}

/// Calls that are enqueued together: the collectives in order, and then all sends and receives at
/// once. They start after the earlier work of all their streams, and all those streams wait for them.
#[derive(Debug, Default)]
pub struct Batch {
    pub(super) collectives: Vec<CollArgs>,
    pub(super) transfers: Vec<P2pArgs>,
    pub(super) streams: Vec<StreamId>,
    pub(super) launch_events: Vec<u64>,
}

impl Batch {
    /// Adds a call on a `cudaStream_t` or a `hipStream_t`. The host ignores the stream.
    pub fn push(&mut self, call: Call, stream: u64) {
        match call.0 {
            Args::Collective(args) => self.collectives.push(args),
            Args::Transfer(args) => self.transfers.push(args),
        }
        if !self.streams.contains(&StreamId(stream)) {
            self.streams.push(StreamId(stream));
        }
    }

    /// Has a `cudaEvent_t` or a `hipEvent_t` recorded just before the calls start.
    pub fn record_at_launch(&mut self, event: u64) {
        self.launch_events.push(event);
    }
}
