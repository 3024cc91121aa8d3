// What the CUDA kernels share. Nothing else is included, since NVRTC comes without headers.

#pragma once

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
#define INFINITE __int_as_float(0x7F800000)
constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: a small integer added to its bits is added to its value
constexpr int ROUNDER_BITS = 0x4B400000;

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
template <class T> struct alignas(16) Eight { T at[8]; };

__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

__device__ float widen(float x) { return x; }
__device__ float widen(bfloat16 x) { return __uint_as_float(x.bits << 16); }
__device__ float widen(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ void store(float* to, float x) { *to = x; }
__device__ void store(bfloat16* to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }
__device__ void store(float16* to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }

__device__ unsigned bfloat16_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// Programmatic dependent launch: see release_next and await_previous among the Triton kernels.
__device__ void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ unsigned address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The instruction takes whole pieces of 16 bytes.
template <class T> __device__ void prefetch_run(const T* items, unsigned count) {
#if __CUDA_ARCH__ >= 900
  const size_t start = reinterpret_cast<size_t>(items) / 16 * 16;
  const unsigned bytes = count * sizeof(T) / 16 * 16;
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// To shared memory, asynchronously. Bytes past `count` are not read, and arrive as zeros.
template <class T> __device__ void copy(T* to, const void* from, int count) {
  if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(to)), "l"(from), "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address_of(to)), "l"(from), "r"(count),
                 "n"(sizeof(T)) : "memory");
  }
}

// Eight or sixteen bytes that this SM will not want again. The load stays where it is written.
template <class T> __device__ T load_once(const T* from) {
  uint4 x;
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "l"(from));
  } else {
    static_assert(sizeof(T) == 16);
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
  }
  return reinterpret_cast<const T&>(x);
}

// The sum over the lanes whose numbers differ only in these bits.
template <int BITS> __device__ float add_lanes(float x) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) x += BITS & bit ? __shfl_xor_sync(ALL_LANES, x, bit) : -0.f;
  return x;
}

// A NaN wins, so it is not lost.
__device__ float larger(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Of a block of activations, to 8 bits.
struct Rounding {
  float scale, inverse;

  // The block is held by the lanes whose numbers differ only in these low bits.
  template <int BITS, int N> static __device__ Rounding among(const float (&values)[N]) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < N; i++) largest[i % 4] = larger(largest[i % 4], fabsf(values[i]));
    float magnitude = larger(larger(largest[0], largest[1]), larger(largest[2], largest[3]));
#pragma unroll
    for (int bit = 1; bit <= BITS; bit *= 2) magnitude = larger(magnitude, __shfl_xor_sync(ALL_LANES, magnitude, bit));
    return {magnitude * (1.f / 127), magnitude > 1e-30f ? __fdividef(127, magnitude) : 0};
  }

  __device__ unsigned codes(float a, float b, float c, float d) const {
    auto code = [&](float x) { return __float_as_uint(fmaf(x, inverse, ROUNDER)); };
    return __byte_perm(__byte_perm(code(a), code(b), 0x40), __byte_perm(code(c), code(d), 0x40), 0x5410);
  }
};

// The low and the high halves of four bytes, each less 8 and times 16, as signed bytes.
__device__ uint2 signed_nibbles(unsigned packed) {
  return {(packed << 4 & 0xF0F0F0F0u) ^ 0x80808080u, (packed & 0xF0F0F0F0u) ^ 0x80808080u};
}

// One block of 16 weight rows times one of 8 columns, on the int8 tensor cores. A warp is 8 groups of 4 parts.
// Group g holds column g, and weight rows g (top) and g + 8 (bottom); its parts hold 8 values of each.
// dots[2 * half + t] belongs to weight row g + 8 * half and column 2 * part + t.
__device__ void multiply_block(uint2 top, uint2 bottom, uint2 column, int (&dots)[4]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
      : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(column.x), "r"(column.y));
}

// The dots must have started at ROUNDER_BITS. That times a float16 is exact, so one instruction removes it and scales.
template <class Scale>
__device__ void add_scaled(const int (&dots)[4], float2 weight_scales, float2 column_scales, float (&sums)[4]) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const float scale = j / 2 ? weight_scales.y : weight_scales.x, dot = __int_as_float(dots[j]);
    const float scaled = sizeof(Scale) == 2 ? fmaf(dot, scale, -ROUNDER * scale) : (dot - ROUNDER) * scale;
    sums[j] += scaled * (j % 2 ? column_scales.y : column_scales.x);
  }
}
