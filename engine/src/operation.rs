//! What a caller asks for, and the signature by which ranks compare their requests.

use std::fmt;

use crate::units::MAX_BYTES;
use crate::{Rank, Result, named_enum, require};

named_enum! {
    /// The type of a buffer's elements.
    DataType, "data type" {
        I8 = "i8" | "int8",
        U8 = "u8" | "uint8",
        I32 = "i32" | "int32",
        U32 = "u32" | "uint32",
        I64 = "i64" | "int64",
        U64 = "u64" | "uint64",
        F16 = "f16" | "half" | "float16" | "fp16",
        Bf16 = "bf16" | "bfloat16",
        F32 = "f32" | "float" | "float32" | "fp32",
        F64 = "f64" | "double" | "float64" | "fp64",
        F8E4M3 = "f8e4m3" | "fp8" | "fp8_e4m3",
        F8E5M2 = "f8e5m2" | "fp8_e5m2",
    }
}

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

named_enum! {
    /// How the ranks' elements are combined.
    ReduceOp, "reduction" {
        Sum = "sum",
        Prod = "prod",
        Min = "min",
        Max = "max",
        Avg = "avg",
        PreMulSum = "premulsum" | "mulsum",
    }
}

named_enum! {
    /// The kinds of operation.
    Collective, "collective" {
        AllReduce = "all_reduce" | "allreduce",
        ReduceScatter = "reduce_scatter" | "reducescatter",
        AllGather = "all_gather" | "allgather",
        AllToAll = "all_to_all" | "alltoall",
        Broadcast = "broadcast",
        Reduce = "reduce",
        Gather = "gather",
        Scatter = "scatter",
        Barrier = "barrier",
        SendRecv = "sendrecv",
    }
}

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
