// The entry points. `build_ptx.py` compiles this file into the embedded `kernels.ptx`, and the
// HIP backend compiles it at run time.
#include "flat.cuh"
#include "interpreter.cuh"
#include "packets.cuh"
#include "steps.cuh"

#define KERNEL extern "C" __global__ void

// One kernel for both kinds of plan, since each kernel has the moves compiled anew.
KERNEL __launch_bounds__(THREADS, 1) run_plans(BY_VALUE Launch arguments) {
  if (IN_PLACE(arguments).seat.words == 0) run_flat(IN_PLACE(arguments));
  else interpret(IN_PLACE(arguments));
}
KERNEL __launch_bounds__(MAX_PACKET_RANKS * ROW, 1) run_packets(BY_VALUE Packets plan) { run_exchanges(IN_PLACE(plan)); }
KERNEL __launch_bounds__(THREADS, 1) run_step_orders(BY_VALUE Shift shift) { work(shift); }
KERNEL post_ticket(u64 desk, u64 ticket) { post(desk, ticket); }

KERNEL delay(u64 duration) {
  for (u64 start = nanoseconds(); nanoseconds() - start < duration;) back_off();
}

KERNEL add_time(u64* total, u64 sign) { atomicAdd(total, sign * nanoseconds()); }

KERNEL verify(u8* actual, const u8* expected, u64 elements, u64 element_bytes, u64* wrong) {
  // `wrong` is in host memory, where an atomic for each thread would take seconds.
  __shared__ u64 in_block;
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  u64 found = 0;
  for (u64 element = (u64)blockIdx.x * blockDim.x + threadIdx.x; element < elements; element += (u64)gridDim.x * blockDim.x) {
    bool differs = false;
    for (u64 at = element * element_bytes; at < (element + 1) * element_bytes; at++) {
      differs |= actual[at] != expected[at];
      actual[at] = ~expected[at];
    }
    found += differs;
  }
  if (found != 0) atomicAdd(&in_block, found);
  __syncthreads();
  if (threadIdx.x == 0 && in_block != 0) atomicAdd(wrong, in_block);
}
