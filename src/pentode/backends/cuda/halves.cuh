// What the products of packed weights and 16-bit activations share: decoding, and storing the results.
//
// Compiled with these defined: Input and Output (element types), INPUT_PTX (PTX's name for an input), Scale, BITS (of
// a code), GATED, READS_RESIDUAL, and EPILOGUE (a body).

#include "common.cuh"

// Two inputs in a register, and arithmetic on both.
struct Pair {
  unsigned bits;

  static __device__ Pair of(float low, float high) {
    Pair pair;
    asm("cvt.rn." INPUT_PTX "x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    return pair;
  }

  __device__ Pair fma(Pair factor, Pair term) const {
    Pair result;
    asm("fma.rn." INPUT_PTX "x2 %0, %1, %2, %3;" : "=r"(result.bits) : "r"(bits), "r"(factor.bits), "r"(term.bits));
    return result;
  }

  // By one half of the other pair.
  __device__ Pair times(Pair other, int half) const {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(other.bits));
    asm("mov.b32 %0, {%1, %1};" : "=r"(other.bits) : "h"(halves[half]));
    return fma(other, {0x80008000});  // plus -0, since Ampere has no plain product of bfloat16
  }
};

// A byte n put under the bits HIGH is the float BASE + n * UNIT. One multiply-add then gives exactly code / GAIN.
constexpr int ZERO_POINT = 1 << (BITS - 1);
template <class T> struct Embedding;
template <> struct Embedding<float16> {
  static constexpr unsigned HIGH = 0x64006400;
  static constexpr double BASE = 1024, UNIT = 1, GAIN = ZERO_POINT;  // scale * GAIN is in range if the weights are
};
template <> struct Embedding<bfloat16> {
  static constexpr unsigned HIGH = 0;  // a subnormal, since no normal one has eight bits to spare
  static constexpr double BASE = 0, UNIT = 0x1p-133, GAIN = 128;
};
using Embedded = Embedding<Input>;

__device__ Pair scale_pair(Scale low, Scale high) {
  return Pair::of(widen(low) * float(Embedded::GAIN), widen(high) * float(Embedded::GAIN));
}

// Two weights, from the codes that start at bit LOW of one half of `bits` and at bit HIGH of the other.
template <int LOW, int HIGH> __device__ Pair decode_pair(unsigned bits, Pair scales, int half) {
  constexpr unsigned CODE = (1 << BITS) - 1, FLIP = Embedded::HIGH | (BITS == 8 ? 0x00800080 : 0);
  constexpr double STEP = 1 / (Embedded::UNIT * Embedded::GAIN), LOW_STEP = STEP / (1 << LOW);
  constexpr double HIGH_STEP = STEP / (1 << HIGH), ZERO = ZERO_POINT / Embedded::GAIN;
  const Pair origin = Pair::of(-Embedded::BASE * LOW_STEP - ZERO, -Embedded::BASE * HIGH_STEP - ZERO);
  Pair codes;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;"  // (bits & mask) ^ FLIP
      : "=r"(codes.bits) : "r"(bits), "r"(CODE << LOW | CODE << (16 + HIGH)), "r"(FLIP));
  return codes.fma(Pair::of(LOW_STEP, HIGH_STEP), origin).times(scales, half);
}

__device__ float epilogue(float first, float second) { EPILOGUE }

// Four adjacent products make one run of the output, which may be cut short or lie off its boundary.
constexpr int RUN = GATED ? 2 : 4;
struct alignas(RUN * sizeof(Output)) Run { Output at[RUN]; };

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ void finish_run(float4 four, Output* row, int first_feature, int features) {
  Output* out = row + first_feature / 4 * RUN;
  const int count = (features - first_feature) / (4 / RUN);
  const bool is_whole = count >= RUN && reinterpret_cast<size_t>(out) % sizeof(Run) == 0;
  const float products[] = {four.x, four.y, four.z, four.w};
  Run run;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const float second = GATED ? products[2 * i % 4 + 1] : READS_RESIDUAL && i < count ? widen(out[i]) : 0;
    store(run.at + i, epilogue(products[i * 4 / RUN], second));
    if (!is_whole && i < count) out[i] = run.at[i];
  }
  if (is_whole) *reinterpret_cast<Run*>(out) = run;
}
