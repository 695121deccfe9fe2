//! How a message is cut into the pieces that ops reduce-copy.

/// Bytes that chunks and shards are a multiple of: every element size and vector width divides it.
pub const ALIGNMENT: u64 = 16;

/// The shards of a message. An element's shard fixes the order in which it is reduced.
#[derive(Clone, Copy, Debug)]
pub enum Sharding {
    /// One buffer in nearly equal shards; the last ones may be short or empty.
    Split { bytes: u64, shards: u32 },
    /// One block for each rank.
    Blocks { bytes: u64, shards: u32 },
    /// The chunks of one number are adjacent. An element's shard then depends on
    /// the chunk size, so this suits only algorithms that reduce every shard in the same order.
    Interleaved { bytes: u64, shards: u32 },
}

impl Sharding {
    /// Bytes in one shard, over all chunks.
    pub fn shard_bytes(self) -> u64 {
        match self {
            Self::Blocks { bytes, .. } | Self::Split { bytes, shards: 1 } => bytes,
            Self::Split { bytes, shards } | Self::Interleaved { bytes, shards } => {
                aligned(bytes.div_ceil(shards.into()))
            }
        }
    }
}

/// Rounds up to whole cache lines where that wastes little.
fn aligned(bytes: u64) -> u64 {
    bytes.next_multiple_of(if bytes >= 2048 { 128 } else { ALIGNMENT })
}

/// Each shard is cut into chunks. A channel group takes the chunk of one number from every shard
/// in each iteration, and the groups take the numbers round-robin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunking {
    pub chunk_bytes: u64,
    pub chunks: u64,
    pub shard_stride: u64,
    pub chunk_stride: u64,
    /// Where the last chunk ends, from the start of a shard.
    pub shard_end: u64,
    /// Where the last shard ends.
    pub end: u64,
}

impl Chunking {
    /// The evenest chunks for `groups` channel groups, with chunks of at most `max_chunk` bytes.
    pub fn new(sharding: Sharding, groups: u32, max_chunk: u64) -> Self {
        let shard = sharding.shard_bytes();
        let max_chunk = max_chunk - max_chunk % if max_chunk >= 2048 { 128 } else { ALIGNMENT };
        let group_bytes = shard.div_ceil(groups.into()).max(1);
        let chunk_bytes =
            aligned(group_bytes.div_ceil(group_bytes.div_ceil(max_chunk))).min(max_chunk);
        // An empty message still has a chunk: its ops are what makes a barrier.
        let chunks = shard.div_ceil(chunk_bytes).max(1);
        let strided = |end| Self {
            chunk_bytes,
            chunks,
            shard_stride: shard,
            chunk_stride: chunk_bytes,
            shard_end: shard,
            end,
        };
        match sharding {
            Sharding::Split { bytes, .. } => strided(bytes),
            Sharding::Blocks { bytes, shards } => strided(bytes * u64::from(shards)),
            Sharding::Interleaved { bytes, shards } => Self {
                shard_stride: chunk_bytes,
                chunk_stride: chunk_bytes * u64::from(shards),
                shard_end: bytes,
                ..strided(bytes)
            },
        }
    }

    pub fn offset(&self, shard: u32, chunk: u64) -> u64 {
        u64::from(shard) * self.shard_stride + chunk * self.chunk_stride
    }

    /// Bytes in a chunk of `span` adjacent shards.
    pub fn length(&self, shard: u32, span: u32, chunk: u64) -> u64 {
        (self.chunk_bytes * u64::from(span))
            .min(self.shard_end.saturating_sub(chunk * self.chunk_stride))
            .min(self.end.saturating_sub(self.offset(shard, chunk)))
    }
}
