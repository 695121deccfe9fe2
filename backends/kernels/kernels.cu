// The entry points. `build_ptx.py` compiles this file into the embedded `kernels.ptx`, and the
// HIP backend compiles it at run time.
#include "first_channel.cuh"
#include "interpreter.cuh"
#include "ll.cuh"
#include "signals.cuh"
#include "host_driven.cuh"

#define KERNEL extern "C" __global__ void

// One kernel serves both kinds of plan, since each kernel has its own copy of the reductions.
KERNEL __launch_bounds__(THREADS, 1) run_plans(BY_VALUE PlanArgs args) {
  if (IN_PLACE(args).comm.interpreted_words == 0) {
    if (Outcome outcome = run_first_channel(IN_PLACE(args)); outcome != ENDED) {
      run_flat(IN_PLACE(args), outcome);
    }
  } else {
    interpret(IN_PLACE(args));
  }
}

KERNEL __launch_bounds__(MAX_LL_RANKS* LL_ROW_THREADS, 1) run_ll(BY_VALUE LlArgs args) {
  await_previous_kernel();
  run_ll_channels<false, 1>(IN_PLACE(args));
}

KERNEL __launch_bounds__(MAX_LL_RANKS* LL_ROW_THREADS, 1) run_wide_ll(BY_VALUE LlArgs args) {
  await_previous_kernel();
  run_ll_channels<false, WIDE_LL_WORDS>(IN_PLACE(args));
}

// A kernel of its own keeps the network's branches out of the shortest path within a node.
KERNEL __launch_bounds__(MAX_LL_RANKS* LL_ROW_THREADS, 1)
    run_ll_with_network(BY_VALUE LlArgs args) {
  await_previous_kernel();
  run_ll_channels<true, 1>(IN_PLACE(args));
}

KERNEL __launch_bounds__(MAX_LL_RANKS* LL_ROW_THREADS, 1) run_ll_group(BY_VALUE LlGroupArgs args) {
  await_previous_kernel();
  run_ll_members(IN_PLACE(args));
}

KERNEL await_sender(BY_VALUE AwaitArgs args) { await_any_sender(IN_PLACE(args)); }

KERNEL await_signals(BY_VALUE AwaitArgs args) { consume_signals(IN_PLACE(args)); }

KERNEL post_signal(u64 counter) { count_signal(counter); }

KERNEL __launch_bounds__(THREADS, 1) run_work_items(BY_VALUE WorkerArgs args) { run_worker(args); }

KERNEL post_launch_id(u64 work_queue, u64 launch_id) { publish_launch(work_queue, launch_id); }

KERNEL delay(u64 duration) {
  for (u64 start = nanoseconds(); nanoseconds() - start < duration;) {
    back_off();
  }
}

KERNEL add_time(u64* total, u64 sign) { atomicAdd(total, sign * nanoseconds()); }

KERNEL verify(u8* actual, const u8* expected, u64 elements, u64 element_bytes, u64* wrong) {
  // `wrong` is in host memory, where an atomic for each thread would take seconds.
  __shared__ u64 in_block;
  if (threadIdx.x == 0) {
    in_block = 0;
  }
  __syncthreads();
  u64 found = 0;
  for (u64 element = (u64)blockIdx.x * blockDim.x + threadIdx.x; element < elements;
       element += (u64)gridDim.x * blockDim.x) {
    bool differs = false;
    for (u64 at = element * element_bytes; at < (element + 1) * element_bytes; at++) {
      differs |= actual[at] != expected[at];
      actual[at] = ~expected[at];
    }
    found += differs;
  }
  if (found != 0) {
    atomicAdd(&in_block, found);
  }
  __syncthreads();
  if (threadIdx.x == 0 && in_block != 0) {
    atomicAdd(wrong, in_block);
  }
}
