// How the matmuls of packed weights and 16-bit activations decode.
//
// Compiled with the headers' definitions, and BLOCKS (in a row). The format is Scale (a type), LOW_BITS and HIGH_BITS
// (of a code), MANTISSA_BITS (0 unless that is a float), SUPERBLOCK (in blocks), BLOCK_GROUPS and FACTORS (in a block),
// FACTOR_ZERO, and MINIMUM_SIGN (or 0).

#include "mma.cuh"
#include "outlet.cuh"

constexpr int BITS = LOW_BITS + HIGH_BITS, PIECES = LOW_BITS / 4;  // of 16 bytes, in a block's low bits
constexpr int FLOATS = MINIMUM_SIGN ? 2 : 1, HIGH_WORDS = HIGH_BITS ? HIGH_BITS : 1;

// Unlike __byte_perm, it does not mask the selector.
__device__ unsigned permute(unsigned first, unsigned second, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
}

struct alignas(4 * HIGH_WORDS) Highs { unsigned at[HIGH_WORDS]; };

template <int BYTES> struct Word { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
using Floats = Word<FLOATS * sizeof(Scale)>::Type;
using Factors = Word<FACTORS>::Type;

// All of a block but its low bits. With zeros, the codes count for nothing. The words are taken apart in assembly, or
// the compiler would do that as soon as they are asked for, and so wait for them.
struct Header {
  Highs highs;
  unsigned floats, factors;

  // The scale of a group or, with number 1, the size of its minimum.
  __device__ float coefficient(int number, int group) const {
    const float value = sizeof(Scale) == 4 ? __uint_as_float(floats) : widen(float16{half_of(floats, number)});
    const float factor = __uint_as_float(permute(factors, ROUNDER_BITS, 0x7650 + number * BLOCK_GROUPS + group));
    return FACTORS ? value * (factor - (ROUNDER + (number ? 0 : FACTOR_ZERO))) : value;
  }
};

// The planes of a matrix, from some row on. triton/planes.py describes them.
struct Planes {
  const uint4* lows;
  const Highs* highs;
  const Floats* floats;
  const Factors* factors;

  __device__ Planes(const char* weights, int n, int first_row) {
    const size_t all = (size_t)n * BLOCKS, before = (size_t)first_row * BLOCKS;
    lows = reinterpret_cast<const uint4*>(weights) + before * PIECES;
    highs = reinterpret_cast<const Highs*>(weights + all * 4 * LOW_BITS) + before;
    factors = reinterpret_cast<const Factors*>(weights + all * 4 * BITS) + before;
    floats = reinterpret_cast<const Floats*>(weights + all * (4 * BITS + FACTORS)) + before / SUPERBLOCK;
  }
};

// A byte n put under the bits HIGH is the float BASE + n * UNIT. One multiply-add then gives exactly code / GAIN.
constexpr int ZERO_POINT = 1 << (BITS - 1);  // even with a minimum: a small one loses less to rounding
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

// With no base and no minimum, that multiply-add can take in the scale too, and still round only once. The scale is
// raised as far as a float16 one can be, and the weights come out smaller by SHORTFALL.
constexpr bool IS_DIRECT = Embedded::BASE == 0 && !MINIMUM_SIGN && !FACTORS && sizeof(Scale) == 2;
constexpr double GAIN = IS_DIRECT || MANTISSA_BITS ? 0x1p111 : Embedded::GAIN;

// A float8's bits, moved to their places in a bfloat16, give its value times this. So it too needs only the scale.
constexpr double FLOAT8_UNIT = MANTISSA_BITS == 3 ? 0x1p-120 : 0x1p-112;
constexpr float SHORTFALL = MANTISSA_BITS ? 1 / (GAIN * FLOAT8_UNIT) : IS_DIRECT ? 1 / (GAIN * Embedded::UNIT) : 1;

// What takes a block's codes to its weights, for two rows: one in each half.
struct Mapping {
  Pair groups[BLOCK_GROUPS][FLOATS];  // the scale, and any offset

  static __device__ Mapping of(const Header (&rows)[2]) {
    Mapping mapping;
#pragma unroll
    for (int group = 0; group < BLOCK_GROUPS; group++) {
      auto scale = [&](int half) { return rows[half].coefficient(0, group); };
      auto offset = [&](int half) {
        return scale(half) * ZERO_POINT + MINIMUM_SIGN * rows[half].coefficient(FLOATS - 1, group);
      };
      mapping.groups[group][0] = Pair::of(scale(0) * float(GAIN), scale(1) * float(GAIN));
      if (MINIMUM_SIGN) mapping.groups[group][FLOATS - 1] = Pair::of(offset(0), offset(1));
    }
    return mapping;
  }

  // The two weights whose codes start at bit LOW of one half of `bits` and at bit HIGH of the other. They are among
  // the block's `eight`th eight values.
  template <int LOW, int HIGH> __device__ Pair decode(unsigned bits, int half, int eight) const {
    const Pair *own = groups[eight * BLOCK_GROUPS / 4], scale = own[0].twice(half);
    if (MANTISSA_BITS) {
      constexpr int SHIFT = 7 - MANTISSA_BITS;
      return Pair{permute(bits, 0, 0xA280) << SHIFT & 0x10001u * (0x8000 | 0x7F << SHIFT)} * scale;  // with signs extended
    }
    constexpr unsigned CODE = (1 << BITS) - 1, FLIP = Embedded::HIGH | (BITS == 8 ? 0x00800080 : 0);
    Pair codes;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;"  // (bits & mask) ^ FLIP
        : "=r"(codes.bits) : "r"(bits), "r"(CODE << LOW | CODE << (16 + HIGH)), "r"(FLIP));
    if (IS_DIRECT) {
      const Pair steps = LOW || HIGH ? scale * Pair::of(1.f / (1 << LOW), 1.f / (1 << HIGH)) : scale;
      return codes.fma(steps, scale * Pair{0x10001u * (0x8000 | ZERO_POINT)});
    }
    constexpr double STEP = 1 / (Embedded::UNIT * GAIN), LOW_STEP = STEP / (1 << LOW), HIGH_STEP = STEP / (1 << HIGH);
    constexpr double ZERO = ZERO_POINT / GAIN;
    const Pair origin = Pair::of(-Embedded::BASE * LOW_STEP - ZERO, -Embedded::BASE * HIGH_STEP - ZERO);
    const Pair levels = codes.fma(Pair::of(LOW_STEP, HIGH_STEP), origin);
    return MINIMUM_SIGN ? levels.fma(scale, own[FLOATS - 1].twice(half)) : levels * scale;
  }
};

// The low half of each byte of `low`, under the high half of each of `high`.
__device__ unsigned merge_nibbles(unsigned low, unsigned high) {
  unsigned bytes;
  asm("lop3.b32 %0, %1, %2, 0x0F0F0F0F, 0xE4;" : "=r"(bytes) : "r"(low), "r"(high));
  return bytes;
}

// Moves the field that starts at bit `start` of each byte to bit 4.
__device__ unsigned above_nibble(unsigned bits, int start) { return start < 4 ? bits << 4 - start : bits >> start - 4; }
