// Packed weights times activations rounded to 8-bit blocks, on the int8 tensor cores.
//
// One instruction is exactly one block, for 16 weight rows and 8 columns. Each lane holds 8 adjacent values of it.
//
// Compiled with these defined: Input and Output (element types), Codec, BLOCKS (in a row), TOKENS and WARPS (in a
// thread block), ROUNDED (whether round_rows runs first), NORMALIZES, GATED, READS_RESIDUAL, and EPILOGUE (a body).

#include "common.cuh"

constexpr int ROUND_BLOCKS = 4;  // blocks that a warp takes in a round
constexpr int ROUNDS = (BLOCKS + ROUND_BLOCKS * WARPS - 1) / (ROUND_BLOCKS * WARPS);

// A codec turns a lane's share of a block into eight signed bytes, each GAIN times too large.
struct q8_0 {
  using Packed = uint2;
  using Scale = float16;
  static constexpr float GAIN = 1;
  static __device__ uint2 decode(uint2 packed) { return packed; }
};

struct int8 : q8_0 { using Scale = float; };

struct q4_0 {
  using Packed = unsigned;
  using Scale = float16;
  static constexpr float GAIN = 16;
  static __device__ uint2 decode(unsigned packed) {
    const auto [even, odd] = signed_nibbles(packed);
    return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};
  }
};

__device__ float epilogue(float first, float second) { EPILOGUE }

struct Rounded { uint2 codes; float scale, squares; };

// Round a block among the four lanes that hold it. The codes do not depend on the norm's factor, which can wait.
__device__ Rounded round_block(Eight<Input> x, Eight<float> norm_weight) {
  float values[8], squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float value = widen(x.at[i]);
    squares += value * value;
    values[i] = NORMALIZES ? value * norm_weight.at[i] : value;
  }
  const Rounding rounding = Rounding::among<0b11>(values);
  return {{rounding.codes(values), rounding.codes(values + 4)}, rounding.scale, squares};
}

// A thread block for each token. It writes what int8_matmul's lanes will read, in their order:
// codes [tile][block][32 lanes], scales [tile][block][8 tokens], and the sums of squares [token].
extern "C" __global__ void round_rows(const Input* x, long long x_stride, const Eight<float>* norm_weight,
                                      uint2* codes, float* scales, float* squares) {
  const int token = blockIdx.x, eights = 4 * BLOCKS;
  const auto* row = reinterpret_cast<const Eight<Input>*>(x + token * x_stride);
  release_next();
  if (NORMALIZES) prefetch(norm_weight + min(threadIdx.x, eights - 1));
  await_previous();

  float total = 0;
  for (int first = 0; first < eights; first += blockDim.x) {
    const int index = first + threadIdx.x, at = min(index, eights - 1);
    const Rounded rounded = round_block(row[at], NORMALIZES ? norm_weight[at] : Eight<float>{});
    if (index < eights) {
      const int place = (token / 8 * BLOCKS + index / 4) * 8 + token % 8;
      codes[4 * place + index % 4] = rounded.codes;
      if (index % 4 == 0) scales[place] = rounded.scale;
      total += rounded.squares;
    }
  }
  if (NORMALIZES) {
    __shared__ float warp_totals[32];
    total = add_lanes<0b11111>(total);
    if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < blockDim.x / 32; warp++) total += warp_totals[warp];
      squares[token] = total;
    }
  }
}

// A thread block makes 16 weight rows of TOKENS tokens. Its warps, at least four, share out K in rounds.
struct Place {
  const int warp = threadIdx.x / 32 % WARPS, lane = threadIdx.x % 32, group = lane / 4, part = lane % 4;
  const int first_n = 16 * blockIdx.x, first_token = TOKENS * blockIdx.y;
};

// A lane's share of one round of weights. Past the last block, zero scales make the codes count for nothing.
// The pointers are not restricted, or the compiler would move these loads after await_previous.
template <int SCALES> struct Weights {
  Codec::Packed codes[ROUND_BLOCKS][2] = {};
  Codec::Scale scales[SCALES][2] = {};

  __device__ Weights(const Codec::Packed* all_codes, const Codec::Scale* all_scales, int n, int first,
                     int first_scale) {
    const Place at;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const size_t row = (size_t)min(at.first_n + at.group + 8 * half, n - 1) * BLOCKS;
#pragma unroll
      for (int i = 0; i < ROUND_BLOCKS; i++) {
        if (first + i < BLOCKS) codes[i][half] = all_codes[4 * (row + first + i) + at.part];
        if (i < SCALES && first_scale + i < BLOCKS) scales[i][half] = all_scales[row + first_scale + i];
      }
    }
  }

  __device__ void multiply(int i, uint2 inputs, int (&dots)[4]) const {
    multiply_block(Codec::decode(codes[i][0]), Codec::decode(codes[i][1]), inputs, dots);
  }

  __device__ float2 scales_of(int i) const { return {widen(scales[i][0]), widen(scales[i][1])}; }
};

// What each warp hands over to be added up. Rows are padded to keep the stores in different banks.
struct Partial { float sums[TOKENS][19], squares[TOKENS]; };
__shared__ Partial partials[WARPS];

// The first 128 threads each finish one weight row of every eighth token. Made early, so its loads overlap the others.
struct Finisher {
  static constexpr int EACH = (TOKENS + 7) / 8;
  const int column = threadIdx.x % 16, row = threadIdx.x / 16;
  Output* outs[EACH] = {};
  float residuals[EACH] = {}, squares[EACH] = {};

  __device__ Finisher(Output* out, long long out_stride, int n, int tokens, const float* known_squares) {
    const Place at;
    const int own_n = at.first_n + column;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int token = at.first_token + row + 8 * i;
      if (row < min(8, TOKENS) && token < tokens && own_n < n && !(GATED && own_n % 2)) {
        outs[i] = out + token * out_stride + (GATED ? own_n / 2 : own_n);
        if (READS_RESIDUAL) residuals[i] = widen(*outs[i]);
        if (NORMALIZES && ROUNDED) squares[i] = known_squares[token];
      }
    }
  }

  __device__ void finish(float epsilon) {
    __syncthreads();
    if (row >= min(8, TOKENS)) return;
    float products[EACH] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        products[i] += partials[warp].sums[row + 8 * i][column];
        if (NORMALIZES && !ROUNDED) squares[i] += partials[warp].squares[row + 8 * i];
      }
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const float factor = (NORMALIZES ? rsqrtf(squares[i] * (1.f / (32 * BLOCKS)) + epsilon) : 1) / Codec::GAIN;
      const float second = GATED ? __shfl_down_sync(ALL_LANES, products[i], 1) * factor : residuals[i];
      if (outs[i]) store(outs[i], epilogue(products[i] * factor, second));
    }
  }
};

#if ROUNDED

// The instruction's 8 columns are 8 tokens, which round_rows has rounded.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
int8_matmul(const Codec::Packed* weight_codes, const Codec::Scale* weight_scales, int n, Output* out,
               long long out_stride, int tokens, float epsilon,
               const uint2* codes, const float2* scales, const float* squares) {
  constexpr int TILES = TOKENS / 8;
  const Place at;
  auto fetch = [&](int first) { return Weights<ROUND_BLOCKS>(weight_codes, weight_scales, n, first, first); };
  release_next();
  auto weights = fetch(ROUND_BLOCKS * at.warp);
  await_previous();
  Finisher finisher(out, out_stride, n, tokens, squares);

  float sums[TILES][4] = {};
#pragma unroll 1
  for (int round = 0, first = ROUND_BLOCKS * at.warp; round < ROUNDS; round++, first += ROUND_BLOCKS * WARPS) {
    uint2 inputs[TILES][ROUND_BLOCKS];
    float2 token_scales[TILES][ROUND_BLOCKS];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
      for (int i = 0; i < ROUND_BLOCKS; i++) {
        const int place = min(at.first_token / 8 + tile, (tokens - 1) / 8) * BLOCKS + min(first + i, BLOCKS - 1);
        inputs[tile][i] = codes[32 * place + at.lane];
        token_scales[tile][i] = scales[4 * place + at.part];
      }
    }
    const auto current = weights;
    if (round + 1 < ROUNDS) weights = fetch(first + ROUND_BLOCKS * WARPS);
#pragma unroll
    for (int i = 0; i < ROUND_BLOCKS; i++) {
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
        current.multiply(i, inputs[tile][i], dots);
        add_scaled(dots, current.scales_of(i), token_scales[tile][i], sums[tile]);
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      partials[at.warp].sums[8 * tile + 2 * at.part + j % 2][at.group + j / 2 * 8] = sums[tile][j];
    }
  }
  finisher.finish(epsilon);
}

#else

// With so few tokens, every thread block rounds them for itself. So that no lane idles, the instruction's 8 columns
// are a round's 4 blocks of 2 tokens: each block's instruction sees its own two columns, and zeros in the others.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
int8_matmul(const Codec::Packed* weight_codes, const Codec::Scale* weight_scales, int n, Output* out,
               long long out_stride, int tokens, float epsilon,
               const Input* x, long long x_stride, const Eight<float>* norm_weight) {
  constexpr int PAIRS = TOKENS / 2;
  const Place at;
  const int own_block = at.group / 2, own_token = at.group % 2;
  auto own_eight = [&](int first) { return 4 * min(first + own_block, BLOCKS - 1) + at.part; };
  auto fetch = [&](int first) { return Weights<1>(weight_codes, weight_scales, n, first, first + at.part); };
  auto fetch_norm = [&](int first) { return NORMALIZES ? norm_weight[own_eight(first)] : Eight<float>{}; };
  release_next();
  auto weights = fetch(ROUND_BLOCKS * at.warp);
  auto norm = fetch_norm(ROUND_BLOCKS * at.warp);
  await_previous();
  Finisher finisher(out, out_stride, n, tokens, nullptr);

  float sums[PAIRS][4] = {}, squares[PAIRS] = {};
#pragma unroll 1
  for (int round = 0, first = ROUND_BLOCKS * at.warp; round < ROUNDS; round++, first += ROUND_BLOCKS * WARPS) {
    Eight<Input> values[PAIRS];
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const Input* row = x + min(at.first_token + 2 * pair + own_token, tokens - 1) * x_stride;
      values[pair] = reinterpret_cast<const Eight<Input>*>(row)[own_eight(first)];
    }
    const auto current = weights;
    const auto current_norm = norm;
    if (round + 1 < ROUNDS) {
      weights = fetch(first + ROUND_BLOCKS * WARPS), norm = fetch_norm(first + ROUND_BLOCKS * WARPS);
    }
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const Rounded rounded = round_block(values[pair], current_norm);
      squares[pair] += first + own_block < BLOCKS ? rounded.squares : 0;
      int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
#pragma unroll
      for (int i = 0; i < ROUND_BLOCKS; i++) current.multiply(i, i == own_block ? rounded.codes : uint2{}, dots);
      const float2 token_scales = {__shfl_sync(ALL_LANES, rounded.scale, 8 * at.part),
                                   __shfl_sync(ALL_LANES, rounded.scale, 8 * at.part + 4)};
      add_scaled(dots, current.scales_of(0), token_scales, sums[pair]);
    }
  }

#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const float sum = add_lanes<0b00011>(sums[pair][j]);
      if (at.part == j) partials[at.warp].sums[2 * pair + j % 2][at.group + j / 2 * 8] = sum;
    }
    if (NORMALIZES) {
      const float sum = add_lanes<0b11011>(squares[pair]);
      if (own_block == 0 && at.part == 0) partials[at.warp].squares[2 * pair + own_token] = sum;
    }
  }
  finisher.finish(epsilon);
}

#endif
