// All that differs between NVRTC and hiprtc. No vendor header is needed.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#ifdef __OPENCL_CPP_VERSION__
#include "opencl_prelude.h"
#else

typedef unsigned long long u64;
typedef long long i64;
typedef double f64;

#define INLINE __device__ inline __attribute__((always_inline))
#define OUTLINED __device__ __attribute__((noinline))

template <class Real>
INLINE Real quotient(Real a, f64 divisor) {
  return a / (Real)divisor;
}

#ifdef __HIPCC_RTC__

// The most threads that run in lockstep.
constexpr u32 WARP = 64;
#define BY_VALUE const
// Taking the address of a kernel's parameter would copy it to every thread's stack.
#define IN_PLACE(parameter) (*(const decltype(parameter)*)__builtin_amdgcn_kernarg_segment_ptr())
typedef u32 Vector __attribute__((ext_vector_type(4)));
#define SYSTEM __HIP_MEMORY_SCOPE_SYSTEM
#define GLOBAL(Type, at) ((__attribute__((address_space(1))) Type*)(at))

// PCIe has no atomic `and` or `or`, and some GPUs silently drop them on host memory.
INLINE u64 change_bits(u64* word, u64 kept, u64 set) {
  u64 old = 0;
  while (true) {
    u64 seen = atomicCAS(word, old, (old & kept) | set);
    if (seen == old) {
      return old;
    }
    old = seen;
  }
}
INLINE u64 set_bits(u64 at, u64 bits) { return change_bits((u64*)at, ~0ull, bits); }
INLINE void clear_bits(u64 at, u64 bits) { change_bits((u64*)at, ~bits, 0); }
INLINE void add_to_word(u64 at, u64 amount) { atomicAdd((u64*)at, amount); }
// Returns the count, and raises it modulo `period`.
INLINE u32 count_round(u64 at, u32 period) { return atomicInc((u32*)at, period - 1); }
// Gives each 32 threads the value of their first.
INLINE u32 from_first_thread(u32 value) { return __shfl(value, 0, 32); }

INLINE u64 load_relaxed(u64 at) {
  return __hip_atomic_load(GLOBAL(u64, at), __ATOMIC_RELAXED, SYSTEM);
}
INLINE u64 load_acquire(u64 at) {
  return __hip_atomic_load(GLOBAL(u64, at), __ATOMIC_ACQUIRE, SYSTEM);
}
INLINE void store_relaxed(u64 at, u64 word) {
  __hip_atomic_store(GLOBAL(u64, at), word, __ATOMIC_RELAXED, SYSTEM);
}
INLINE void store_release(u64 at, u64 word) {
  __hip_atomic_store(GLOBAL(u64, at), word, __ATOMIC_RELEASE, SYSTEM);
}
INLINE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }
INLINE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }
INLINE void full_fence_device() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
INLINE void full_fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
INLINE void load_pair(u64 at, u64& first, u64& second) {
  first = load_relaxed(at);
  second = load_relaxed(at + 8);
}
INLINE void store_pair(u64 at, u64 first, u64 second) {
  store_relaxed(at, first);
  store_relaxed(at + 8, second);
}
// These two order a block's threads through a counter in shared memory.
INLINE void count_in_block(u32* counter) {
#ifdef __GFX9__
  // A workgroup's release does not wait for stores here, and another wavefront's signal could pass.
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
  __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
}
INLINE u32 load_in_block(const u32* counter) {
  return __hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP);
}
INLINE void hand_over(u32* counter, u32, u32) { count_in_block(counter); }
INLINE void take_over(u32, u32) {}
INLINE bool as_a_warp(bool goes_on) { return goes_on; }
INLINE Vector load_vector(u64 at) { return *GLOBAL(const Vector, at); }
INLINE void store_vector(u64 at, Vector value) { *GLOBAL(Vector, at) = value; }
INLINE float widen_half(u32 code) { return __builtin_bit_cast(_Float16, (u16)code); }
INLINE u32 narrow_half(float value) {
#ifdef __AMDGCN__
  // LLVM would fuse an earlier product with the conversion, which turns -0 into +0.
  asm("" : "+v"(value));
#endif
  return __builtin_bit_cast(u16, (_Float16)value);
}
INLINE u64 nanoseconds() { return wall_clock64() * NANOSECONDS_PER_TICK; }
INLINE void back_off() { __builtin_amdgcn_s_sleep(1); }
INLINE void pause() { back_off(); }
INLINE u32 reread_thread_index() { return threadIdx.x; }
INLINE u32 reread_block_index() { return blockIdx.x; }
INLINE void keep_earlier_loads() {}
INLINE u64 computed_here(u64 value) { return value; }
INLINE void await_previous_kernel() {}
INLINE void let_next_kernel_start() {}

#else

constexpr u32 WARP = 32;
#define BY_VALUE const __grid_constant__
#define IN_PLACE(parameter) parameter
struct __align__(16) Vector { u32 x, y, z, w; };

INLINE u64 load_relaxed(u64 at) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE u64 load_acquire(u64 at) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(at) : "memory");
  return word;
}
INLINE void store_relaxed(u64 at, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
INLINE void store_release(u64 at, u64 word) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(word) : "memory");
}
// CUDA's own atomics take a generic address, and wait for the memory's answer even if it is unused.
INLINE u64 set_bits(u64 at, u64 bits) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(at), "l"(bits)
               : "memory");
  return old;
}
INLINE void clear_bits(u64 at, u64 bits) {
  asm volatile("red.relaxed.gpu.global.and.b64 [%0], %1;" ::"l"(at), "l"(~bits) : "memory");
}
INLINE void add_to_word(u64 at, u64 amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(amount) : "memory");
}
INLINE u32 count_round(u64 at, u32 period) {
  u32 count;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(count)
               : "l"(at), "r"(period - 1));
  return count;
}
INLINE u32 from_first_thread(u32 value) { return __shfl_sync(~0u, value, 0); }
INLINE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// A full fence also keeps earlier stores before later loads.
INLINE void full_fence_device() { asm volatile("fence.sc.gpu;" ::: "memory"); }
INLINE void full_fence_system() { asm volatile("fence.sc.sys;" ::: "memory"); }
// Each word of a pair is atomic; the pair is not.
INLINE void load_pair(u64 at, u64& first, u64& second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(at)
               : "memory");
}
INLINE void store_pair(u64 at, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second)
               : "memory");
}
INLINE void count_in_block(u32* counter) {
  u32 at = __cvta_generic_to_shared(counter);
  asm volatile("red.release.cta.shared.add.u32 [%0], 1;" ::"r"(at) : "memory");
}
INLINE u32 load_in_block(const u32* counter) {
  u32 at = __cvta_generic_to_shared(counter);
  u32 count;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(count) : "r"(at) : "memory");
  return count;
}
// A release would wait for the thread's stores, so a named barrier of `threads` orders them
// instead. A warp that has seen the counter complete takes them over, and then never waits at the
// barrier.
INLINE void hand_over(u32* counter, u32 barrier, u32 threads) {
  u32 at = __cvta_generic_to_shared(counter);
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  asm volatile("red.relaxed.cta.shared.add.u32 [%0], 1;" ::"r"(at) : "memory");
}
// All threads of a warp must come to a barrier, so they go on only if all would.
INLINE bool as_a_warp(bool goes_on) { return __all_sync(~0u, goes_on); }
INLINE void take_over(u32 barrier, u32 threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
INLINE Vector load_vector(u64 at) {
  Vector v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(at));
  return v;
}
INLINE void store_vector(u64 at, Vector v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w));
}
INLINE float widen_half(u32 code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)code));
  return value;
}
INLINE u32 narrow_half(float value) {
  u16 code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
}
INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
INLINE void back_off() { __nanosleep(200); }
INLINE void pause() { __nanosleep(20); }
// The assembler would save registers by putting some loads off until others have returned.
INLINE void keep_earlier_loads() { __syncwarp(__activemask()); }
// The compiler would put a computation off until its use, which may be after a wait.
INLINE u64 computed_here(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}
// A kernel may start before the stream's previous one has ended. Before this wait it must neither
// end nor touch memory that kernels write. The host makes an instruction of the comment for GPUs
// that have it. Peers read this GPU's memory through its L2 cache, so they too see the previous
// kernel's writes after the wait.
INLINE void await_previous_kernel() { asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory"); }
// Call this only after the block's last wait and its last store of a result. Any earlier, the next
// kernel could take a peer's multiprocessors, or miss the result if it reads before its own wait.
INLINE void let_next_kernel_start() { asm volatile("// sm_90: griddepcontrol.launch_dependents;"); }
// The compiler cannot keep what is derived from this in a register, and so never spills it.
INLINE u32 reread_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
INLINE u32 reread_block_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

#endif
#endif

template <class T>
INLINE constexpr T least_of(T a, T b) {
  return a < b ? a : b;
}
