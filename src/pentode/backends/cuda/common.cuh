// What the CUDA kernels share. Nothing else is included, since NVRTC comes without headers.

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: a small integer added to its bits is added to its value
constexpr int ROUNDER_BITS = 0x4B400000;

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;

__device__ float widen(float x) { return x; }
__device__ float widen(bfloat16 x) { return __uint_as_float(x.bits << 16); }
__device__ float widen(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ void store(float* to, float x) { *to = x; }
__device__ void store(bfloat16* to, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }
__device__ void store(float16* to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }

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

// The low and the high halves of four bytes, each less 8 and times 16, as signed bytes.
__device__ uint2 signed_nibbles(unsigned packed) {
  return {(packed << 4 & 0xF0F0F0F0u) ^ 0x80808080u, (packed & 0xF0F0F0F0u) ^ 0x80808080u};
}

// One block of 16 features times one of 8 columns, on the int8 tensor cores. A warp's lanes form 8 groups of 4 parts.
// Group g holds column g, and features g (top) and g + 8 (bottom); its parts hold 8 values of each.
// dots[2 * half + t] belongs to feature g + 8 * half and column 2 * part + t.
__device__ void multiply_block(uint2 top, uint2 bottom, uint2 column, int (&dots)[4]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
      : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(column.x), "r"(column.y));
}

// The dots must have started at ROUNDER_BITS.
__device__ void add_scaled(const int (&dots)[4], float2 feature_scales, float2 column_scales, float (&sums)[4]) {
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const float scale = (j / 2 ? feature_scales.y : feature_scales.x) * (j % 2 ? column_scales.y : column_scales.x);
    sums[j] += (__int_as_float(dots[j]) - ROUNDER) * scale;
  }
}
