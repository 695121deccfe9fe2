//! How a message is cut into the pieces that steps move.

/// Bytes that chunks and parts are a multiple of: every element size and vector width divides it.
pub const ALIGNMENT: u64 = 16;

/// The parts of a message. An element's part fixes the order in which it is reduced.
#[derive(Clone, Copy, Debug)]
pub enum Sharding {
    /// One buffer in nearly equal parts; the last ones may be short or empty.
    Split { bytes: u64, shards: u32 },
    /// One block for each rank.
    Blocks { bytes: u64, shards: u32 },
    /// Each tile is a contiguous range, cut into adjacent parts. An element's part then depends on
    /// the chunk size, so this suits only algorithms that reduce every part in the same order.
    Interleaved { bytes: u64, shards: u32 },
}

impl Sharding {
    /// Bytes in one part, over all tiles.
    pub fn shard_bytes(self) -> u64 {
        match self {
            Self::Blocks { bytes, .. } | Self::Split { bytes, shards: 1 } => bytes,
            Self::Split { bytes, shards: parts } | Self::Interleaved { bytes, shards: parts } => {
                aligned(bytes.div_ceil(parts.into()))
            }
        }
    }
}

/// Rounds up to whole cache lines where that wastes little.
fn aligned(bytes: u64) -> u64 {
    bytes.next_multiple_of(if bytes >= 2048 { 128 } else { ALIGNMENT })
}

/// A tile is one chunk of every part. Channels take tiles in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunking {
    pub chunk_bytes: u64,
    pub chunks: u64,
    pub shard_stride: u64,
    pub chunk_stride: u64,
    /// Where the last tile ends, from the start of a part.
    pub shard_end: u64,
    /// Where the last part ends.
    pub end: u64,
}

impl Chunking {
    /// The evenest tiles for `stripes` channels, with chunks of at most `max_chunk` bytes.
    pub fn new(cut: Sharding, stripes: u32, max_chunk: u64) -> Self {
        let part = cut.shard_bytes();
        let max_chunk = max_chunk - max_chunk % if max_chunk >= 2048 { 128 } else { ALIGNMENT };
        let share = part.div_ceil(stripes.into()).max(1);
        let chunk = aligned(share.div_ceil(share.div_ceil(max_chunk))).min(max_chunk);
        // An empty message still has a tile: its steps are what makes a barrier.
        let tiles = part.div_ceil(chunk).max(1);
        let strided = |end| Self {
            chunk_bytes: chunk,
            chunks: tiles,
            shard_stride: part,
            chunk_stride: chunk,
            shard_end: part,
            end,
        };
        match cut {
            Sharding::Split { bytes, .. } => strided(bytes),
            Sharding::Blocks { bytes, shards: parts } => strided(bytes * u64::from(parts)),
            Sharding::Interleaved { bytes, shards: parts } => Self {
                shard_stride: chunk,
                chunk_stride: chunk * u64::from(parts),
                shard_end: bytes,
                ..strided(bytes)
            },
        }
    }

    pub fn offset(&self, part: u32, tile: u64) -> u64 {
        u64::from(part) * self.shard_stride + tile * self.chunk_stride
    }

    /// Bytes in `span` adjacent parts of a tile.
    pub fn length(&self, part: u32, span: u32, tile: u64) -> u64 {
        (self.chunk_bytes * u64::from(span))
            .min(self.shard_end.saturating_sub(tile * self.chunk_stride))
            .min(self.end.saturating_sub(self.offset(part, tile)))
    }
}
