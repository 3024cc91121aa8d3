// 16 weight rows times 8 tokens over a slice of 64 columns, on the tensor cores, with both operands in registers.
//
// A warp is 8 groups of 4 parts. Group g holds token g and weight rows g and g + 8, and part p holds columns 16p to
// 16p + 15 of each. The instructions expect other columns, but both operands agree on the order, which is all that
// matters. sums[2 * half + t] belongs to weight row g + 8 * half and token 2p + t.
//
// A codec fetches a lane's `Piece` of the weights and makes it `Ready`, makes an `Operand` of its 16 inputs, and
// multiplies the two. One or the other takes in the norm's weights, and the operand adds to its token's sum of squares.

#include "common.cuh"

constexpr int SLICE = 64;

template <class T> struct Sixteen {
  Eight<T> halves[2];
  __device__ float operator[](int i) const { return widen(halves[i / 8].at[i % 8]); }
};

// For a codec that does its work once the input has come.
template <class Piece> struct OnInputs {
  using Ready = Piece;

  template <bool NORMALIZES> static __device__ Ready ready(const Piece& piece, const Sixteen<float>&) { return piece; }

  template <bool NORMALIZES, class T>
  static __device__ void weigh(const Sixteen<T>& inputs, const Sixteen<float>& norm, float (&x)[16], float& squares) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      x[i] = inputs[i];
      if (NORMALIZES) squares += x[i] * x[i], x[i] *= norm[i];
    }
  }
};

// A lane's share of two rows of integer codes. triton/planes.py has their layout.
template <int BITS, class Scale> struct Packed {
  struct alignas(2 * BITS) Codes { unsigned words[BITS / 2]; } codes[2];
  struct alignas(2 * sizeof(Scale)) Scales { Scale blocks[2]; } scales[2];

  template <int K> static __device__ Packed fetch(const char* weights, int n, const int (&rows)[2], int column) {
    const auto* scales = reinterpret_cast<const Scale*>(weights + (size_t)n * (K * BITS / 8));
    Packed piece;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const size_t first = (size_t)rows[half] * K;
      const Scale* own = scales + first / 32 + column / SLICE * 2;
      piece.codes[half] = load_once(reinterpret_cast<const Codes*>(weights) + (first + min(column, K - 16)) / 16);
      piece.scales[half] = K % SLICE ? Scales{own[0], own[(column | 32) < K]} : *reinterpret_cast<const Scales*>(own);
    }
    return piece;
  }

  // A code under these bits is the float 2^15 + code. Times a float16, 2^15 + ZERO is exact.
  __device__ float value(int half, int i) const {
    constexpr unsigned BASE = 0x47000000, ZERO = 1 << (BITS - 1);
    const unsigned word = codes[half].words[i * BITS / 32];
    const unsigned bytes = BITS == 8 ? word ^ 0x80808080u : word >> i % 2 * 4 & 0x0F0F0F0Fu;
    const float code = __uint_as_float(__byte_perm(bytes, BASE, 0x7404 + 16 * (i * BITS / 8 % 4)));
    const float scale = widen(threadIdx.x & 2 ? scales[half].blocks[1] : scales[half].blocks[0]);
    return sizeof(Scale) == 2 ? fmaf(code, scale, -(32768.f + ZERO) * scale) : (code - (32768.f + ZERO)) * scale;
  }
};

// K must be a multiple of 16.
template <class T> struct Dense {
  Sixteen<T> rows[2];

  template <int K> static __device__ Dense fetch(const char* weights, int, const int (&rows)[2], int column) {
    const auto* runs = reinterpret_cast<const Sixteen<T>*>(weights) + min(column, K - 16) / 16;
    return {runs[(size_t)rows[0] * (K / 16)], runs[(size_t)rows[1] * (K / 16)]};
  }

  __device__ float value(int half, int i) const { return rows[half][i]; }
};

// Integer codes meet inputs that are rounded to 8-bit blocks.
template <int BITS, class Scale> struct Int8 : OnInputs<Packed<BITS, Scale>> {
  static constexpr int MOST_HELD = BITS == 8 ? 6 : 10;

  using Piece = Packed<BITS, Scale>;
  using Codes = typename Piece::Codes;
  struct Operand { uint4 codes[2]; float2 scales[2]; };  // for each block. Lanes that hold the other one have zeros.

  template <bool NORMALIZES, class T>
  static __device__ Operand operand(const Sixteen<T>& inputs, const Sixteen<float>& norm, float& squares) {
    const unsigned part = threadIdx.x % 4;
    float x[16];
    Int8::template weigh<NORMALIZES>(inputs, norm, x, squares);
    const Rounding rounding = Rounding::among<0b1>(x);
    uint4 codes;
#pragma unroll
    for (int word = 0; word < 4; word++) {  // nibbles come apart as the even columns and the odd
      const float* from = BITS == 8 ? x + 4 * word : x + word / 2 * 8 + word % 2;
      (&codes.x)[word] = rounding.codes(from[0], from[8 / BITS], from[16 / BITS], from[24 / BITS]);
    }
    const float scale = rounding.scale * (BITS == 8 ? 1 : 1.f / 16);
    Operand operand;
#pragma unroll
    for (int block = 0; block < 2; block++) {
      operand.codes[block] = part / 2 == block ? codes : uint4{};
      operand.scales[block] = {__shfl_sync(ALL_LANES, scale, 8 * part + 2 * block),
                               __shfl_sync(ALL_LANES, scale, 8 * part + 2 * block + 4)};
    }
    return operand;
  }

  static __device__ uint2 eight(const Codes& codes, int index) {
    if constexpr (BITS == 8) return {codes.words[2 * index], codes.words[2 * index + 1]};
    else return signed_nibbles(codes.words[index]);
  }

  static __device__ void multiply(const Piece& piece, const Operand& x, float (&sums)[4]) {
#pragma unroll
    for (int block = 0; block < 2; block++) {
      int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
      multiply_block(eight(piece.codes[0], 0), eight(piece.codes[1], 0), {x.codes[block].x, x.codes[block].y}, dots);
      multiply_block(eight(piece.codes[0], 1), eight(piece.codes[1], 1), {x.codes[block].z, x.codes[block].w}, dots);
      const float2 scales = {widen(piece.scales[0].blocks[block]), widen(piece.scales[1].blocks[block])};
      add_scaled<Scale>(dots, scales, x.scales[block], sums);
    }
  }
};

// Weights become bfloat16 before the input comes, so little is left to do then.
template <class Stored> struct Bfloat16 {
  static constexpr int MOST_HELD = 5;

  using Piece = Stored;
  struct Operand { unsigned pairs[8]; };
  struct Ready { Operand rows[2]; };

  template <bool NORMALIZES> static __device__ Ready ready(const Piece& piece, const Sixteen<float>& norm) {
    auto weight = [&](int half, int i) { return NORMALIZES ? piece.value(half, i) * norm[i] : piece.value(half, i); };
    Ready ready;
#pragma unroll
    for (int i = 0; i < 16; i++) {
      unsigned& pair = ready.rows[i / 8].pairs[i % 8];
      pair = bfloat16_pair(weight(i / 8, i % 8 * 2), weight(i / 8, i % 8 * 2 + 1));
      asm volatile("" : "+r"(pair));  // or the compiler would put it off until it is needed
    }
    return ready;
  }

  // A token times itself is on the diagonal of the tokens times the tokens.
  template <bool NORMALIZES, class T>
  static __device__ Operand operand(const Sixteen<T>& inputs, const Sixteen<float>&, float& squares) {
    Operand x;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      x.pairs[i] = sizeof(T) == 2 ? reinterpret_cast<const unsigned*>(&inputs)[i] : bfloat16_pair(inputs[2 * i], inputs[2 * i + 1]);
    }
    if (NORMALIZES) {
      const unsigned group = threadIdx.x % 32 / 4;
      float products[4] = {};
      multiply({x, x}, x, products);
      squares += group / 2 != threadIdx.x % 4 ? 0 : group % 2 ? products[1] : products[0];
    }
    return x;
  }

  static __device__ void multiply(const Ready& weights, const Operand& x, float (&sums)[4]) {
    const unsigned *top = weights.rows[0].pairs, *bottom = weights.rows[1].pairs;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(top[i]), "r"(bottom[i]), "r"(top[i + 1]), "r"(bottom[i + 1]), "r"(x.pairs[i]), "r"(x.pairs[i + 1]));
    }
  }
};

// TF32 holds 16-bit weights exactly, and has the range that inputs need before they are normalized.
template <class T> struct Tf32 : OnInputs<Dense<T>> {
  static constexpr int MOST_HELD = 3;

  using Piece = Dense<T>;
  struct Operand { unsigned values[16]; };

  template <bool NORMALIZES, class Element>
  static __device__ Operand operand(const Sixteen<Element>& inputs, const Sixteen<float>& norm, float& squares) {
    float x[16];
    Tf32::template weigh<NORMALIZES>(inputs, norm, x, squares);
    Operand operand;
#pragma unroll
    for (int i = 0; i < 16; i++) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(operand.values[i]) : "f"(x[i]));
    return operand;
  }

  static __device__ void multiply(const Piece& piece, const Operand& x, float (&sums)[4]) {
    auto weight = [&](int half, int i) { return __float_as_uint(piece.value(half, i)); };
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(weight(0, i)), "r"(weight(1, i)), "r"(weight(0, i + 1)), "r"(weight(1, i + 1)),
            "r"(x.values[i]), "r"(x.values[i + 1]));
    }
  }
};
