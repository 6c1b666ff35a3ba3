// The PTX that CUDA C++ cannot spell without the toolkit's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f16 = unsigned short;
using bf16 = unsigned short;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

// One lane's share of the operands of an mma. With g = lane / 4 and t = lane % 4:
struct FragA { u32 x[4]; };                        // rows g and g + 8, in the low half of k and then the high
struct FragB { u32 x[2]; };                        // column g, in the low half of k and then the high
template <typename T> struct FragC { T x[4]; };    // columns 2t and 2t + 1, of row g and then row g + 8

// Programmatic dependent launch, from sm_90. A kernel whose variant is declared to overlap may start while earlier ones
// run. Until it has waited, it writes nothing, and reads only the weights and the step. Other inputs must not be marked
// __restrict__, which would let their loads move above the wait.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Called first thing, so that the next GEMM fetches its weights as soon as a multiprocessor has room for it.
INLINE void admit_later_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
INLINE u64 global_address(const void* pointer) { return __cvta_generic_to_global(pointer); }

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global_address(address))); }

// Goes around L1, since nothing that is copied is read twice by a block. The condition is a predicate: a branch would
// split the caller's loop, and the assembler would no longer interleave its copies with its mmas.
// It takes no cache policy: with one, ptxas before 13.4 can make a copy that traps on sm_90.
INLINE void copy_async_if(bool wanted, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

INLINE void copy_async_or_zero(u32 to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Each eight lanes give the addresses of one matrix's 16-byte rows.
INLINE void load_matrices(FragB& b, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(b.x[0]), "=r"(b.x[1]) : "r"(address) : "memory");
}

INLINE void load_matrices(FragB& first, FragB& second, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first.x[0]), "=r"(first.x[1]), "=r"(second.x[0]), "=r"(second.x[1]) : "r"(address) : "memory");
}

INLINE void load_matrices_transposed(FragB& first, FragB& second, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first.x[0]), "=r"(first.x[1]), "=r"(second.x[0]), "=r"(second.x[1]) : "r"(address) : "memory");
}

// 16 × 32 unsigned bytes times 32 × 8 signed bytes.
INLINE void mma(FragC<int>& c, const FragA& a, const FragB& b) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(c.x[0]), "+r"(c.x[1]), "+r"(c.x[2]), "+r"(c.x[3])
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[0]), "r"(b.x[1]));
}

// 16 × 16 times 16 × 8, in f16.
INLINE void mma(FragC<float>& c, const FragA& a, const FragB& b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c.x[0]), "+f"(c.x[1]), "+f"(c.x[2]), "+f"(c.x[3])
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[0]), "r"(b.x[1]));
}

INLINE void mma_bf16(FragC<float>& c, const FragA& a, const FragB& b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c.x[0]), "+f"(c.x[1]), "+f"(c.x[2]), "+f"(c.x[3])
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[0]), "r"(b.x[1]));
}

INLINE u32 pack_f16(float low, float high) {
  u32 packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

INLINE u32 pack_bf16(float low, float high) {
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Adds four signed bytes to a sum.
INLINE int add_bytes(u32 bytes, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(0x01010101));
  return sum;
}

// Flushes subnormals, as an atomic add does.
INLINE float add_flushing(float a, float b) {
  asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Returns the count before. Whoever sees this arrival also sees what came before it.
INLINE u32 count_arrival(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(global_address(counter)) : "memory");
  return before;
}

INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
