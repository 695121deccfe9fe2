// The kernels' HIP branch as x86-64 code. A block is a thread, and its threads are fibers that take
// turns at barriers and while they poll. That checks their logic, and no GPU's memory model.
#include <sched.h>
#include <time.h>

#include <cstring>
#include <memory>

#include "kernels_on_cpu.h"

namespace {

constexpr size_t STACK_BYTES = 24 * 1024 + 64;

struct Fiber {
  void* stack;
  bool waits, is_over;
};

struct Block {
  const Kernel* kernel;
  const char* arguments;
  Fiber fibers[1024];
  void* scheduler;
  unsigned running, polls;
  bool votes, vote_result;
  // For each 32 threads, how often they have come to a shuffle, and its last two values.
  unsigned arrivals[32], shuffled[32][2];
};

thread_local Block* block;
thread_local Dimensions threadIdx, blockIdx, blockDim, gridDim;

extern "C" void change_stack(void** saved, void* next);
asm("change_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, "
    "(%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

void give_way() { change_stack(&block->fibers[block->running].stack, block->scheduler); }

void poll() {
  if (++block->polls % 8 == 0) {
    give_way();
  }
}

bool __syncthreads_or(bool vote) {
  block->votes |= vote, block->fibers[block->running].waits = true;
  return give_way(), block->vote_result;
}

unsigned __shfl(unsigned value, unsigned lane, unsigned width) {
  unsigned group = block->running / width;
  unsigned round = block->arrivals[group]++ / width;
  if (block->running % width == lane) {
    block->shuffled[group][round % 2] = value;
  }
  while (block->arrivals[group] / width == round) {
    give_way();
  }
  return block->shuffled[group][round % 2];
}

unsigned atomicInc(unsigned* count, unsigned last) {
  unsigned old = __atomic_load_n(count, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(count, &old, old >= last ? 0 : old + 1, false,
                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

unsigned long long wall_clock64() {
  timespec now;
  return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec * 1000000000ull + now.tv_nsec;
}

using Word = unsigned long long;
Word atomicCAS(Word* word, Word expected, Word value) {
  return __sync_val_compare_and_swap(word, expected, value);
}
Word atomicAdd(Word* word, Word value) { return __sync_fetch_and_add(word, value); }
Word atomicExch(Word* word, Word value) {
  return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
}

}  // namespace

#define __HIPCC_RTC__
#define NANOSECONDS_PER_TICK 1
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __syncthreads() __syncthreads_or(false)
#define __hip_atomic_load(at, order, scope) (poll(), __atomic_load_n(at, order))
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, order)
#define __hip_atomic_fetch_add(at, value, order, scope) __atomic_fetch_add(at, value, order)
#define __builtin_amdgcn_fence(order, scope) (poll(), __atomic_thread_fence(order))
#define __builtin_amdgcn_s_sleep(cycles) give_way()
#define __builtin_amdgcn_kernarg_segment_ptr() block->arguments
#define __int_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_int(value) __builtin_bit_cast(int, value)
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)
#define __popcll(bits) __builtin_popcountll(bits)
#define __fdividef(a, b) ((float)(a) / (float)(b))
#include "../../backends/kernels/prelude.cuh"
std::atomic<size_t> bytes_stored_on_host;
std::atomic<size_t> bytes_multicast;

static void store_counted_vector(u64 at, Vector value) {
  if (at < GPU_MEMORY_START || at >= GPU_MEMORY_END) {
    bytes_stored_on_host.fetch_add(sizeof(value), std::memory_order_relaxed);
  }
  store_vector(at, value);
}
#define store_vector store_counted_vector
#include "../../backends/kernels/kernels.cu"
#include "multimem_on_cpu.h"
// It needs those instructions.
#include "../../backends/kernels/multicast.cuh"

const Kernel* find_kernel(const char* name) {
  static const Kernel ALL[] = {
      {"run_plans", 1, sizeof(PlanArgs), [](const u64* all) { run_plans(*(PlanArgs*)all); }},
      {"run_ll", 1, sizeof(LlArgs), [](const u64* all) { run_ll(*(LlArgs*)all); }},
      {"run_wide_ll", 1, sizeof(LlArgs), [](const u64* all) { run_wide_ll(*(LlArgs*)all); }},
      {"run_ll_with_network", 1, sizeof(LlArgs),
       [](const u64* all) { run_ll_with_network(*(LlArgs*)all); }},
      {"run_ll_group", 1, sizeof(LlGroupArgs),
       [](const u64* all) { run_ll_group(*(LlGroupArgs*)all); }},
      {"await_sender", 1, sizeof(AwaitArgs),
       [](const u64* all) { await_sender(*(AwaitArgs*)all); }},
      {"await_signals", 1, sizeof(AwaitArgs),
       [](const u64* all) { await_signals(*(AwaitArgs*)all); }},
      {"post_signal", 1, 8, [](const u64* all) { post_signal(all[0]); }},
      {"run_work_items", 1, sizeof(WorkerArgs),
       [](const u64* all) { run_work_items(*(WorkerArgs*)all); }},
      {"post_launch_id", 2, 8, [](const u64* all) { post_launch_id(all[0], all[1]); }},
      {"run_multicast", 1, sizeof(MulticastArgs),
       [](const u64* all) { run_multicast(*(MulticastArgs*)all); }},
      {"probe_multicast", 1, 8, [](const u64* all) { probe_multicast(all[0]); }},
      {"delay", 1, 8, [](const u64* all) { delay(all[0]); }},
      {"add_time", 2, 8, [](const u64* all) { add_time((u64*)all[0], all[1]); }},
      {"verify", 5, 8,
       [](const u64* all) { verify((u8*)all[0], (u8*)all[1], all[2], all[3], (u64*)all[4]); }},
  };
  for (const Kernel& kernel : ALL) {
    if (strcmp(kernel.name, name) == 0) {
      return &kernel;
    }
  }
  return nullptr;
}

static void start_fiber() {
  block->kernel->run((const u64*)block->arguments);
  block->fibers[block->running].is_over = true;
  give_way();
}

void run_block(const Kernel& kernel, const char* arguments, unsigned number, unsigned blocks,
               Dimensions size) {
  static thread_local std::unique_ptr<char[]> stacks(new char[1024 * STACK_BYTES]);
  Block own = {&kernel, arguments};
  unsigned count = size.x * size.y, live = count;
  block = &own, blockIdx = {number}, gridDim = {blocks}, blockDim = size;
  for (unsigned i = 0; i < count; i++) {
    void** top = (void**)(stacks.get() + (i + 1) * STACK_BYTES);
    top[-2] = (void*)start_fiber, own.fibers[i].stack = top - 8;
  }
  while (live > 0) {
    unsigned waiting = 0;
    for (own.running = 0; own.running < count; own.running++) {
      Fiber& fiber = own.fibers[own.running];
      if (fiber.is_over) {
        continue;
      }
      if (!fiber.waits) {
        threadIdx = {own.running % size.x, own.running / size.x},
        change_stack(&own.scheduler, fiber.stack);
      }
      live -= fiber.is_over, waiting += fiber.waits;
    }
    if (waiting < live) {
      sched_yield();
      continue;
    }
    own.vote_result = own.votes, own.votes = false;
    for (unsigned i = 0; i < count; i++) {
      own.fibers[i].waits = false;
    }
  }
}
