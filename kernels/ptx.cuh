// The PTX that CUDA C++ cannot spell without the toolkit's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f16 = unsigned short;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One lane's share of the operands of an mma. With g = lane / 4 and t = lane % 4:
struct FragA { u32 x[4]; };                        // rows g and g + 8, in the low half of k and then the high
struct FragB { u32 x[2]; };                        // column g, in the low half of k and then the high
template <typename T> struct FragC { T x[4]; };    // columns 2t and 2t + 1, of row g and then row g + 8

// From sm_90, a kernel that calls this may start while the one before it runs. Until it returns, only the weights and
// the step may be read. Anything else must not be marked __restrict__, which would let its loads move above the call.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Goes around L1, since nothing that is copied is read twice by a block.
INLINE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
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

INLINE u32 pack_f16(float low, float high) {
  u32 packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
