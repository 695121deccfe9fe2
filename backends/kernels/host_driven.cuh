// The device's side of host-driven execution: each block is a worker that executes the host's work
// items. The engine's `protocol::work_queue` describes the protocol.
#pragma once
#include "reduce_copy.cuh"
#include "wait.cuh"

constexpr u32 ITEM_HEADER_WORDS = sizeof(WorkItemHeader) / 8;

// Threads load a word each, and then all read the fields.
union WorkItemWords {
  u64 words[ITEM_HEADER_WORDS];
  WorkItemHeader header;
};
__shared__ WorkItemWords current_item;

// Tells the host which launch the stream has reached. It runs with a thread for each worker.
INLINE void publish_launch(u64 queue, u64 launch_id) {
  u64 phase = 0;
  if (__syncthreads_or(threadIdx.x == 0 && load_relaxed(queue + QUEUE_TIMED_OUT) != 0)) {
    phase = PHASE_FINISHED;
  }
  store_relaxed(queue + QUEUE_ITEMS + ITEM_BYTES * threadIdx.x + ITEM_PHASE, phase);
  __syncthreads();
  if (threadIdx.x != 0) {
    return;
  }
  store_relaxed(queue + QUEUE_PHASE, phase);
  store_release(queue + QUEUE_LAUNCH_ID, launch_id);
}

// Returns the work item's first word, or 0 when the burst is over.
INLINE u64 wait_for_item(const WorkerArgs& args, u64 item) {
  u64 last_heartbeat = 0;
  u64 last_heard = 0;
#pragma unroll 1
  for (u32 spins = 1;; spins++) {
    u64 phase = load_relaxed(item + ITEM_PHASE);
    u64 counts = load_acquire(item);
    if (counts != 0 || phase > args.phase) {
      return counts;
    }
    if (spins % 1024 != 0) {
      continue;
    }
    u64 heartbeat = load_relaxed(args.work_queue + QUEUE_HEARTBEAT);
    u64 now = nanoseconds();
    if (last_heard == 0 || heartbeat != last_heartbeat) {
      last_heartbeat = heartbeat;
      last_heard = now;
    }
    if (now - last_heard < args.timeout_ns) {
      continue;
    }
    store_relaxed(args.status + STATUS_FAILURE, failure_word(TIMEOUT, args.rank, args.rank));
    store_relaxed(args.work_queue + QUEUE_TIMED_OUT, 1);
    store_relaxed(item + ITEM_PHASE, PHASE_FINISHED);
    store_release(args.work_queue + QUEUE_PHASE, PHASE_FINISHED);
    return 0;
  }
}

INLINE void run_worker(const WorkerArgs& worker) {
  u64 item = worker.work_queue + QUEUE_ITEMS + ITEM_BYTES * blockIdx.x;
  const WorkItemHeader& header = current_item.header;
#pragma unroll 1
  while (true) {
    if (threadIdx.x == 0) {
      current_item.words[0] = wait_for_item(worker, item);
    }
    __syncthreads();
    u32 num_sources = current_item.header.num_sources;
    u32 num_destinations = current_item.header.num_destinations;
    if (num_sources == 0) {
      return;
    }
    if (threadIdx.x != 0 && threadIdx.x < ITEM_HEADER_WORDS + num_sources + num_destinations) {
      u64 word = load_relaxed(item + 8 * threadIdx.x);
      u32 operand = threadIdx.x - ITEM_HEADER_WORDS;
      if (threadIdx.x < ITEM_HEADER_WORDS) {
        current_item.words[threadIdx.x] = word;
      } else if (operand < num_sources) {
        operands.sources[operand] = word;
      } else {
        operands.destinations[operand - num_sources] = word;
      }
      // This thread has just loaded the word that holds the length.
      if (threadIdx.x == 1) {
        operands.bytes[0] = current_item.header.bytes;
      }
    }
    __syncthreads();
    ReduceCopyArgs args = {};
    args.scale = scale_of(header.reduction);
    args.divisor = header.reduction.divisor;
    args.op = header.reduction.op;
    args.sources = num_sources;
    args.destinations = num_destinations;
    args.own_input = header.scaled_source;
    reduce_copy(header.reduction.data_type, args, 1, ONE_RUN, operands.bytes[0]);
    __syncthreads();
    if (threadIdx.x == 0) {
      store_release(item, 0);
    }
  }
}
