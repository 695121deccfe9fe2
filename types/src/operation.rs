//! What a caller asks for, and the signature by which ranks compare their requests.

use std::fmt;

use crate::units::MAX_BYTES;
use crate::{Rank, Result, impl_names, require};

/// The type of a buffer's elements.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum DataType {
    #[strum(to_string = "i8", serialize = "int8")]
    I8,
    #[strum(to_string = "u8", serialize = "uint8")]
    U8,
    #[strum(to_string = "i32", serialize = "int32")]
    I32,
    #[strum(to_string = "u32", serialize = "uint32")]
    U32,
    #[strum(to_string = "i64", serialize = "int64")]
    I64,
    #[strum(to_string = "u64", serialize = "uint64")]
    U64,
    #[strum(to_string = "f16", serialize = "half", serialize = "float16", serialize = "fp16")]
    F16,
    #[strum(to_string = "bf16", serialize = "bfloat16")]
    Bf16,
    #[strum(to_string = "f32", serialize = "float", serialize = "float32", serialize = "fp32")]
    F32,
    #[strum(to_string = "f64", serialize = "double", serialize = "float64", serialize = "fp64")]
    F64,
    #[strum(to_string = "f8e4m3", serialize = "fp8", serialize = "fp8_e4m3")]
    F8E4M3,
    #[strum(to_string = "f8e5m2", serialize = "fp8_e5m2")]
    F8E5M2,
}

impl_names!(DataType, "data type");

/// In the order of NCCL's numbers, which its interface and its logs use.
pub const NCCL_TYPES: [DataType; 12] = {
    use DataType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
};
/// Likewise. The numbers after these are a communicator's pre-multiplied sums.
pub const NCCL_OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];

impl DataType {
    pub const fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// How the ranks' elements are combined.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum ReduceOp {
    #[strum(to_string = "sum")]
    Sum,
    #[strum(to_string = "prod")]
    Prod,
    #[strum(to_string = "min")]
    Min,
    #[strum(to_string = "max")]
    Max,
    #[strum(to_string = "avg")]
    Avg,
    #[strum(to_string = "premulsum", serialize = "mulsum")]
    PreMulSum,
}

impl_names!(ReduceOp, "reduction");

/// The kinds of operation.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum Collective {
    #[strum(to_string = "all_reduce", serialize = "allreduce")]
    AllReduce,
    #[strum(to_string = "reduce_scatter", serialize = "reducescatter")]
    ReduceScatter,
    #[strum(to_string = "all_gather", serialize = "allgather")]
    AllGather,
    #[strum(to_string = "all_to_all", serialize = "alltoall")]
    AllToAll,
    #[strum(to_string = "broadcast")]
    Broadcast,
    #[strum(to_string = "reduce")]
    Reduce,
    #[strum(to_string = "gather")]
    Gather,
    #[strum(to_string = "scatter")]
    Scatter,
    #[strum(to_string = "barrier")]
    Barrier,
    #[strum(to_string = "sendrecv")]
    SendRecv,
}

impl_names!(Collective, "collective");

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the input holds one block for each rank.
    pub fn splits_input(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll | Self::Scatter)
    }

    /// Whether the output holds one block from each rank.
    pub fn joins_output(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::Gather)
    }

    /// Blocks in the larger of the two buffers.
    pub fn blocks(self, ranks: u32) -> u32 {
        if self.splits_input() || self.joins_output() { ranks } else { 1 }
    }

    /// nccl-tests' ratio of bus bandwidth to algorithm bandwidth.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast | Self::Reduce | Self::SendRecv | Self::Barrier => 1.0,
            _ => others,
        }
    }
}

/// Everything about a call that all ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Operation {
    pub collective: Collective,
    /// Elements in one block; see [`Collective::blocks`].
    pub count: u64,
    pub data_type: DataType,
    /// `Sum` where nothing is reduced.
    pub op: ReduceOp,
    /// 0 where there is no root.
    pub root: Rank,
}

impl Operation {
    pub fn new(collective: Collective, count: u64, data_type: DataType) -> Self {
        Self { collective, count, data_type, op: ReduceOp::Sum, root: 0 }
    }

    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, 0, DataType::U8)
    }

    pub fn with_op(self, op: ReduceOp) -> Self {
        if self.collective.reduces() { Self { op, ..self } } else { self }
    }

    pub fn with_root(self, root: Rank) -> Self {
        if self.collective.has_root() { Self { root, ..self } } else { self }
    }

    pub fn validate(&self, ranks: u32) -> Result<()> {
        require!(self.root < ranks, "root {} is not one of the {ranks} ranks", self.root);
        let blocks = u64::from(self.collective.blocks(ranks));
        let bytes = self.count.saturating_mul(self.data_type.bytes() * blocks);
        require!(bytes <= MAX_BYTES, "a count of {} is more than any device holds", self.count);
        Ok(())
    }

    pub fn block_bytes(&self) -> u64 {
        self.count * self.data_type.bytes()
    }

    /// The larger of a rank's two buffers, which nccl-tests calls the size.
    pub fn size(&self, ranks: u32) -> u64 {
        self.block_bytes() * u64::from(self.collective.blocks(ranks))
    }

    /// Bytes that `rank` reads from its input.
    pub fn input_bytes(&self, rank: Rank, ranks: u32) -> u64 {
        match self.collective {
            Collective::Broadcast | Collective::Scatter if rank != self.root => 0,
            collective if collective.splits_input() => self.size(ranks),
            _ => self.block_bytes(),
        }
    }

    /// Bytes written to the output of `rank`.
    pub fn output_bytes(&self, rank: Rank, ranks: u32) -> u64 {
        match self.collective {
            Collective::Reduce | Collective::Gather if rank != self.root => 0,
            collective if collective.joins_output() => self.size(ranks),
            _ => self.block_bytes(),
        }
    }

    /// Where the input and the output start within one buffer of [`Self::size`] bytes.
    pub fn in_place_offsets(&self, rank: Rank) -> (u64, u64) {
        let own_block = u64::from(rank) * self.block_bytes();
        match (self.collective.splits_input(), self.collective.joins_output()) {
            (true, false) => (0, own_block),
            (false, true) => (own_block, 0),
            _ => (0, 0),
        }
    }

    /// Two words, of 40 and 56 bits, that are equal only for equal operations.
    pub fn signature(&self) -> [u64; 2] {
        let kind = (self.collective as u64 + 1) | (self.data_type as u64) << 4;
        [kind | (self.op as u64) << 8 | u64::from(self.root) << 12, self.count]
    }

    pub fn from_signature([word, count]: [u64; 2]) -> Option<Self> {
        let field = |shift: u32| (word >> shift & 15) as usize;
        Some(Self {
            collective: *Collective::ALL.get(field(0).checked_sub(1)?)?,
            data_type: *DataType::ALL.get(field(4))?,
            op: *ReduceOp::ALL.get(field(8))?,
            root: (word >> 12 & 0xfff_ffff) as Rank,
            count,
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.collective == Collective::Barrier {
            return self.collective.fmt(f);
        }
        write!(f, "{}({} × {}", self.collective, self.count, self.data_type)?;
        if self.collective.reduces() {
            write!(f, ", {}", self.op)?;
        }
        if self.collective.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(")")
    }
}
