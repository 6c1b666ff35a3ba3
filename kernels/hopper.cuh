// The PTX of sm_90a: mbarriers, the tensor memory accelerator (TMA) and warpgroup mma.
#pragma once
#include "ptx.cuh"

// An mbarrier in shared memory. Its phases alternate in parity, and a new one counts as having finished an odd phase.
struct Barrier {
  u32 address;

  INLINE void initialize(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive_if(bool wanted) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 ::"r"(address), "r"(u32(wanted)) : "memory");
  }

  // The phase then also waits for copies of this many bytes.
  INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  INLINE void await(u32 parity) const {
    asm volatile("{ .reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra retry; }"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

// Makes new barriers visible to the TMA.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// How L2 treats what a copy brings in.
struct CachePolicy {
  u64 bits;

  INLINE explicit CachePolicy(bool evicts_first) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    bits = evicts_first ? first : normal;
  }
};

// The driver's description of a tensor, and of the box that one copy takes. What lies outside the tensor reads as zeros.
struct __align__(64) TensorMap {
  u64 opaque[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  INLINE void copy(u32 to, u32 x, u32 y, Barrier landed, CachePolicy policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(this), "r"(x), "r"(y), "r"(landed.address), "l"(policy.bits) : "memory");
  }

  INLINE void copy(u32 to, u32 x, u32 y, u32 z, Barrier landed, CachePolicy policy) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(this), "r"(x), "r"(y), "r"(z), "r"(landed.address), "l"(policy.bits) : "memory");
  }
};

// A warpgroup gives registers back to its block, or waits until it can take more.
template <int COUNT> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Adds in L2, so that the thread need not wait for the old values.
INLINE void add_in_place(float2* to, float2 values) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(global_address(to)), "f"(values.x), "f"(values.y) : "memory");
}

// Describes a B operand: K-major rows of 128 bytes under the 128-byte swizzle, with 1,024 bytes to each eight.
INLINE u64 operand_descriptor(u32 address) { return 1ull << 62 | u64(1024 / 16) << 32 | 1 << 16 | address / 16; }

// Orders writes of registers before the wgmmas that read them.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_PENDING> INLINE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across a fence or a wait, which it does not know to concern them.
template <typename T> INLINE void pin(T& word) { asm volatile("" : "+r"(word)::"memory"); }

// Inline assembly has no arrays, so each width spells its sums out. A and B come first, to keep their numbers.
#define SUM_NAMES_8 "%5, %6, %7, %8"
#define SUM_NAMES_16 SUM_NAMES_8 ", %9, %10, %11, %12"
#define SUM_NAMES_32 SUM_NAMES_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define SUM_NAMES_64 SUM_NAMES_32 ", %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36"
#define SUM_NAMES_96 SUM_NAMES_64 ", %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52"
#define SUM_NAMES_128 SUM_NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68"
#define SUM_NAMES_160 SUM_NAMES_128 ", %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84"
#define SUM_NAMES_176 SUM_NAMES_160 ", %85, %86, %87, %88, %89, %90, %91, %92"

#define GROUP(i) "+r"(sums[i].x[0]), "+r"(sums[i].x[1]), "+r"(sums[i].x[2]), "+r"(sums[i].x[3])
#define SUMS_8 GROUP(0)
#define SUMS_16 SUMS_8, GROUP(1)
#define SUMS_32 SUMS_16, GROUP(2), GROUP(3)
#define SUMS_64 SUMS_32, GROUP(4), GROUP(5), GROUP(6), GROUP(7)
#define SUMS_96 SUMS_64, GROUP(8), GROUP(9), GROUP(10), GROUP(11)
#define SUMS_128 SUMS_96, GROUP(12), GROUP(13), GROUP(14), GROUP(15)
#define SUMS_160 SUMS_128, GROUP(16), GROUP(17), GROUP(18), GROUP(19)
#define SUMS_176 SUMS_160, GROUP(20), GROUP(21)

// 64 × 32 unsigned bytes times 32 × N signed bytes. Each warp gives 16 rows, in the fragments of an mma.
#define DEFINE_WGMMA(N) \
  INLINE void wgmma(FragC<int> (&sums)[N / 8], FragA& a, u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.u8.s8 {" SUM_NAMES_##N "}, {%0, %1, %2, %3}, %4, 1;" \
                 : "+r"(a.x[0]), "+r"(a.x[1]), "+r"(a.x[2]), "+r"(a.x[3]), "+l"(b), SUMS_##N); \
  }

DEFINE_WGMMA(8)
DEFINE_WGMMA(16)
DEFINE_WGMMA(32)
DEFINE_WGMMA(64)
DEFINE_WGMMA(96)
DEFINE_WGMMA(128)
DEFINE_WGMMA(160)
DEFINE_WGMMA(176)
