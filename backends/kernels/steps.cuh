// The device's side of stepped plans: each block is a worker that carries out the host's orders.
// The engine's `desk` module has the protocol.
#pragma once
#include "mailbox.cuh"
#include "moves.cuh"

__shared__ u64 order_head[ORDER_HEAD];

// A thread for each worker.
INLINE void post(u64 desk, u64 ticket) {
  u64 phase = 0;
  if (__syncthreads_or(threadIdx.x == 0 && load_relaxed(desk + DESK_DESERTED) != 0)) phase = DESK_FINISHED;
  store_relaxed(desk + DESK_ORDERS + ORDER_BYTES * threadIdx.x + ORDER_PHASE, phase);
  __syncthreads();
  if (threadIdx.x != 0) return;
  store_relaxed(desk + DESK_PHASE, phase);
  store_release(desk + DESK_TICKET, ticket);
}

// Returns the order's first word, or 0 when the step is over.
INLINE u64 await_order(const Shift& shift, u64 order) {
  u64 pulse = 0, since = 0;
#pragma unroll 1
  for (u32 spins = 1;; spins++) {
    u64 phase = load_relaxed(order + ORDER_PHASE), counts = load_acquire(order);
    if (counts != 0 || phase > shift.phase) return counts;
    if (spins % 1024 != 0) continue;
    u64 latest = load_relaxed(shift.desk + DESK_PULSE), now = nanoseconds();
    if (since == 0 || latest != pulse) pulse = latest, since = now;
    if (now - since < shift.patience) continue;
    store_relaxed(shift.status + STATUS_FAILURE, failure_word(TIMEOUT, shift.rank, shift.rank));
    store_relaxed(shift.desk + DESK_DESERTED, 1);
    store_relaxed(order + ORDER_PHASE, DESK_FINISHED);
    store_release(shift.desk + DESK_PHASE, DESK_FINISHED);
    return 0;
  }
}

INLINE void work(const Shift& shift) {
  u64 order = shift.desk + DESK_ORDERS + ORDER_BYTES * blockIdx.x;
#pragma unroll 1
  while (true) {
    if (threadIdx.x == 0) order_head[0] = await_order(shift, order);
    __syncthreads();
    u32 sources = (u32)order_head[0], destinations = order_head[0] >> 32;
    if (sources == 0) return;
    if (threadIdx.x != 0 && threadIdx.x < ORDER_HEAD + sources + destinations) {
      u64 word = load_relaxed(order + 8 * threadIdx.x);
      u32 operand = threadIdx.x - ORDER_HEAD;
      if (threadIdx.x < ORDER_HEAD) order_head[threadIdx.x] = word;
      else if (operand < sources) operands.sources[operand] = word;
      else operands.destinations[operand - sources] = word;
      if (threadIdx.x == 1) operands.bytes[0] = (u32)word;
    }
    __syncthreads();
    u32 data_type = (u32)order_head[4] % ORDER_SCALE_IN_MEMORY;
    u64 scale = order_head[4] & ORDER_SCALE_IN_MEMORY ? load_scale(order_head[2], data_type) : order_head[2];
    const Recipe recipe = {scale, __longlong_as_double(order_head[3]), (u32)(order_head[4] >> 32), 0,
                           sources, destinations, (u32)(order_head[1] >> 32)};
    move(data_type, recipe, 1, ONE_RUN, operands.bytes[0]);
    __syncthreads();
    if (threadIdx.x == 0) store_release(order, 0);
  }
}
