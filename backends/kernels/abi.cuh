// The engine's memory layout and the kernels' arguments. `src/gpu/abi.rs` has the same
// structures, and its test compares every `constexpr` and size here with the Rust side.
#pragma once
#include "prelude.cuh"

constexpr u64 ARENA_FAILURE = 0;
constexpr u64 ARENA_SLAB_LOCK = 8;
constexpr u64 ARENA_FINISHED_COUNT = 16;
constexpr u64 ARENA_FINISHED_BITS = 32;
constexpr u64 ARENA_POOL = 64;
constexpr u64 ARENA_PEERS = 128;
constexpr u64 PEER_BYTES = 32;
constexpr u64 MAILBOX_BYTES = 128;
constexpr u64 MAILBOX_FLAGS = 64;
constexpr u64 TAG_SHIFT = 56;
constexpr u64 EXPOSED = 0x1000000000000;
constexpr u64 RETRACTED = 0x2000000000000;
constexpr u64 IN_POOL = 0x1000000000000;
constexpr u64 POOL_UNIT = 245760;
constexpr u64 STATUS_FAILURE = 0;
constexpr u64 STATUS_REQUEST = 8;
constexpr u64 STATUS_TAG = 16;
constexpr u64 STATUS_SIGNATURES = 24;
constexpr u64 RECORD_TAG = 16;
constexpr u64 RECORD_WAIT = 32;
constexpr u64 RECORD_MOVED = 40;
constexpr u64 RECORD_TILES = 24;
constexpr u64 RECORD_BYTES = 48;
constexpr u64 DESK_TICKET = 0;
constexpr u64 DESK_PHASE = 8;
constexpr u64 DESK_PULSE = 16;
constexpr u64 DESK_DESERTED = 24;
constexpr u64 DESK_ORDERS = 128;
constexpr u64 DESK_FINISHED = 1048576;
constexpr u32 ORDER_HEAD = 5;
constexpr u64 ORDER_BYTES = 2176;
constexpr u64 ORDER_PHASE = 2168;
constexpr u32 ORDER_SCALE_IN_MEMORY = 0x10000;
constexpr u32 RANK_BITS = 28;
constexpr u32 WINDOW = 2;
constexpr u32 FAREWELL = 0;
constexpr u32 MAX_FAN = 128;
constexpr u32 MAX_PACKET_RANKS = 8;
constexpr u32 INBOX_BYTES = 1024;
constexpr u32 THREADS = 512;
constexpr u32 LAUNCH_WORDS = 496;
constexpr u32 NOWHERE = 0xffffffff;
constexpr u32 NO_OPERAND = 0xff;
constexpr u32 OUTWARD = 4;
constexpr u32 MAX_FLAT_RANKS = 8;
constexpr u32 MAX_FLAT_STEPS = 4;

enum Cause { MISMATCH = 1, TIMEOUT, ABORTED, LEFT, DIED, NETWORK };
enum Awaited { FOR_GREETING = 1, FOR_FLAG, FOR_SLAB };
enum DataType { I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64, F8E4M3, F8E5M2 };
enum Fold { SUM, PROD, MIN, MAX };
enum Scaling { UNSCALED, SCALE_GIVEN, SCALE_IN_MEMORY };
enum Form { LINEAR, POWER, FLIP, HALF, OTHER_HALF, PARTNER };
enum Storage { INPUT, OUTPUT, WINDOW_SLOT, SINGLE_SLOT, FLAG };
enum Kind { REDUCE, COPY, FLAGS };
enum FlatStorage { UNUSED, OWN_INPUT, OWN_OUTPUT, PEER_INPUT, PEER_OUTPUT, INWARD_SLOT, OUTWARD_SLOT };
enum Mark { COMPLETES = 1, ENDS_LOOP = 2, ENDS_PHASE = 4 };

struct Seat {
  u64 arena, status, timeout, tag;
  // Offsets into any rank's arena.
  u64 sequences, mailboxes, inboxes, slab;
  u32 rank, ranks, slab_units, channels;
  u32 words;  // of the launch that are to be interpreted; 0 for a flat plan
  u32 one_device;
};
static_assert(sizeof(Seat) == 88, "");

struct Reduction {
  u64 scale;    // or its address
  f64 divisor;  // 0 for none
  u16 data_type, fold;
  u32 scales;  // a Scaling
};
static_assert(sizeof(Reduction) == 24, "");

struct Index {
  u32 base, start, modulus;
  short per_round, per_member;
  u32 form;
};
static_assert(sizeof(Index) == 20, "");

struct Peers {
  Index rank;
  u32 count;
};
static_assert(sizeof(Peers) == 24, "");

struct Term {
  Peers peers;
  Index at;
  u32 first, per_tile;
  u16 storage, flag;
};
static_assert(sizeof(Term) == 56, "");

// Followed by its terms. A wait is a step with only a source, and a signal has only a destination.
struct Step {
  Index part, span;
  u32 rounds;
  u8 kind, marks, sources, destinations;
};
static_assert(sizeof(Step) == 48, "");

// Followed by the sets of ranks to greet, then by the steps.
struct Program {
  u16 greets, steps;
  u32 needs_slab;
};
static_assert(sizeof(Program) == 8, "");

struct Plan {
  u64 chunk, tiles, part_stride, tile_stride, part_end, end;
  u16 programs[2];  // for even and odd channels, in words from the first job
  u16 channels_per_stripe, direct;
};
static_assert(sizeof(Plan) == 56, "");

struct Job {
  u64 input, output, signature[2];
  Reduction reduction;
  Plan plans[2];  // the second is the fallback
  u32 partner;
  // The first channel of this rank's set of mailboxes, and of the set in which peers hear from it.
  u16 own_set, peer_set;
  u16 first_block, blocks, channels;
  u8 has_fallback, is_collective;
};
static_assert(sizeof(Job) == 184, "");

// What a step does with the operands that have been listed.
struct Listing {
  u8 kind, completes, sources, destinations;
  u32 own_input;  // the source to scale, or NO_OPERAND
};
static_assert(sizeof(Listing) == 8, "");

struct FlatOperand {
  u8 storage, position;
  u8 at;    // its part or its slot
  u8 part;  // that has the move's length
};
static_assert(sizeof(FlatOperand) == 4, "");

// A source and a destination for each step: those that involve this rank, or some of the own.
struct FlatPeer {
  u64 arena;
  u64 views[2];  // where it sees this rank's input and output
  FlatOperand operands[2*MAX_FLAT_STEPS];
};
static_assert(sizeof(FlatPeer) == 56, "");

// The steps of a job's plan, and then those of its fallback.
struct Flat {
  u8 steps[2], needs_slab[2];
  u32 starts_with_fallback;
  u64 turns;  // of a staged plan's first channel
  Listing listings[MAX_FLAT_STEPS];
  FlatPeer peers[MAX_FLAT_RANKS];
};
static_assert(sizeof(Flat) == 496, "");

// Jobs, then the programs that they share; or one job, then its flat plans.
struct Launch {
  Seat seat;
  u64 words[LAUNCH_WORDS];
};
static_assert(sizeof(Launch) == 4056, "");

// Offsets into the input of what goes to a rank, and into the output of what comes from it.
struct PacketPeer {
  u64 arena;
  u32 push, pull;  // or NOWHERE
};
static_assert(sizeof(PacketPeer) == 16, "");

// A packet plan, flattened.
struct Packets {
  Seat seat;
  u64 input, output, signature[2];
  Reduction reduction;
  u32 chunk, bytes, channels;
  u32 folds;  // whether all that is pulled is folded into one result
  PacketPeer peers[MAX_PACKET_RANKS];
};
static_assert(sizeof(Packets) == 288, "");

// One step of a stepped launch.
struct Shift {
  u64 desk, status;
  u64 patience;  // with a host that shows no sign of life
  u32 phase, rank;
};
static_assert(sizeof(Shift) == 32, "");
