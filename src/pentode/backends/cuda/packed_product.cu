// Packed weights times activations rounded to 8-bit blocks, on the int8 tensor cores.
//
// One m16n8k32 instruction is exactly one block, for 16 features and 8 tokens. A warp's lanes form 8 groups of 4.
// A group holds one token, and features g and g + 8; each of its lanes holds 8 adjacent values of the block.
//
// Compiled with these defined: Input and Output (element types), Codec, TILES (of 8 tokens in a thread block),
// ROUNDED (whether round_rows has run first), NORMALIZES, GATED, READS_RESIDUAL, and EPILOGUE (a function body).
// It includes nothing, since NVRTC comes without headers.

constexpr int DEPTH = 4;  // blocks that a warp has in flight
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

template <class T> struct alignas(16) Eight { T at[8]; };

// A codec turns a lane's share of a block into eight signed bytes, each SCALE times too large.
struct q8_0 {
  using Packed = uint2;
  static constexpr float SCALE = 1;
  static __device__ uint2 decode(uint2 packed) { return packed; }
};

struct q4_0 {
  using Packed = unsigned;
  static constexpr float SCALE = 16;
  static __device__ uint2 decode(unsigned packed) {
    unsigned even = (packed << 4 & 0xF0F0F0F0u) ^ 0x80808080u, odd = (packed & 0xF0F0F0F0u) ^ 0x80808080u;
    return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};
  }
};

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

__device__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ float epilogue(float first, float second) { EPILOGUE }

struct Rounded { uint2 codes; float scale, squares; };

// Round a block among the four lanes that hold it. The codes do not depend on the norm's factor, which can wait.
__device__ Rounded round_block(Eight<Input> x, Eight<float> norm_weight) {
  float values[8], squares = 0;
  int largest = 0;  // compared as integers, so that a NaN wins and is not lost
#pragma unroll
  for (int i = 0; i < 8; i++) {
    float value = widen(x.at[i]);
    squares += value * value;
    values[i] = NORMALIZES ? value * norm_weight.at[i] : value;
    largest = max(largest, __float_as_int(values[i]) & 0x7FFFFFFF);
  }
  largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
  float magnitude = __int_as_float(largest), inverse = magnitude > 1e-30f ? __fdividef(127, magnitude) : 0;
  auto code = [&](int i) { return __float_as_uint(fmaf(values[i], inverse, ROUNDER)); };
  auto quad = [&](int i) {
    return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
  };
  return {{quad(0), quad(4)}, magnitude * (1.f / 127), squares};
}

// A thread block for each token. It writes what packed_product's lanes will read, in their order:
// codes [tile][block][32 lanes], scales [tile][block][8 tokens], and the sums of squares [token].
extern "C" __global__ void round_rows(const Input* x, int x_stride, const Eight<float>* norm_weight, int blocks,
                                      uint2* codes, float* scales, float* squares) {
  const int token = blockIdx.x, eights = 4 * blocks;
  const auto* row = reinterpret_cast<const Eight<Input>*>(x + (size_t)token * x_stride);
  release_next();
  if (NORMALIZES) prefetch(norm_weight + min(threadIdx.x, eights - 1));
  await_previous();

  float total = 0;
  for (int first = 0; first < eights; first += blockDim.x) {
    const int index = first + threadIdx.x, at = min(index, eights - 1);
    const Rounded rounded = round_block(row[at], NORMALIZES ? norm_weight[at] : Eight<float>{});
    if (index < eights) {
      const int place = (token / 8 * blocks + index / 4) * 8 + token % 8;
      codes[4 * place + index % 4] = rounded.codes;
      if (index % 4 == 0) scales[place] = rounded.scale;
      total += rounded.squares;
    }
  }
  if (NORMALIZES) {
    __shared__ float warp_totals[32];
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < blockDim.x / 32; warp++) total += warp_totals[warp];
      squares[token] = total;
    }
  }
}

struct Weights { Codec::Packed codes[DEPTH][2]; float16 scales[DEPTH][2]; };

// What each warp hands over to be added up. Rows are padded to keep a tile's stores in different banks.
struct Partial { float sums[8 * TILES][20], squares[8]; };

// A thread block for 16 features and 8 * TILES tokens. Its warps, at least four, share out the depth.
extern "C" __global__ void __launch_bounds__(512)
packed_product(const Codec::Packed* __restrict__ weight_codes, const float16* __restrict__ weight_scales, int features,
               int blocks, const Input* x, int x_stride, const Eight<float>* norm_weight, float epsilon,
               const uint2* codes, const float2* scales, const float* squares, Output* out, int out_stride, int tokens) {
  extern __shared__ Partial partials[];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32, group = lane / 4, part = lane % 4;
  const int first_feature = 16 * blockIdx.x, first_tile = TILES * blockIdx.y, last_tile = (tokens - 1) / 8;

  auto fetch = [&](int first) {
    Weights fetched = {};  // past the end, zero scales make a block count for nothing
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const size_t row = (size_t)min(first_feature + group + 8 * half, features - 1) * blocks;
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        if (first + i < blocks) {
          fetched.codes[i][half] = weight_codes[4 * (row + first + i) + part];
          fetched.scales[i][half] = weight_scales[row + first + i];
        }
      }
    }
    return fetched;
  };

  release_next();
  Weights next = fetch(DEPTH * warp);
  if (NORMALIZES && !ROUNDED) prefetch(norm_weight + min(4 * DEPTH * warp + lane % 16, 4 * blocks - 1));
  await_previous();

  // The first 128 threads will each finish one feature of one token in every tile.
  const int feature = first_feature + threadIdx.x % 16, first_token = 8 * first_tile + threadIdx.x / 16;
  const bool finishes = threadIdx.x < 128 && feature < features && !(GATED && feature % 2);
  out += (size_t)first_token * out_stride + (GATED ? feature / 2 : feature);
  float residuals[TILES] = {}, token_squares[TILES] = {};
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    if (finishes && first_token + 8 * tile < tokens) {
      if (READS_RESIDUAL) residuals[tile] = widen(out[(size_t)8 * tile * out_stride]);
      if (NORMALIZES && ROUNDED) token_squares[tile] = squares[first_token + 8 * tile];
    }
  }

  const auto* row = reinterpret_cast<const Eight<Input>*>(x + (size_t)min(8 * first_tile + group, tokens - 1) * x_stride);
  float sums[TILES][4] = {}, own_squares = 0;
  for (int first = DEPTH * warp; first < blocks; first += DEPTH * warps) {
    const Weights weights = next;
    next = fetch(first + DEPTH * warps);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const int block = min(first + i, blocks - 1);
      const uint2 top = Codec::decode(weights.codes[i][0]), bottom = Codec::decode(weights.codes[i][1]);
      const float feature_scales[2] = {widen(weights.scales[i][0]), widen(weights.scales[i][1])};
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        uint2 inputs;
        float2 token_scales;  // of the two tokens whose sums this lane gets
        if (ROUNDED) {
          const int place = min(first_tile + tile, last_tile) * blocks + block;
          inputs = codes[32 * place + lane];
          token_scales = scales[4 * place + part];
        } else {
          const int at = 4 * block + part;
          const Rounded rounded = round_block(row[at], NORMALIZES ? norm_weight[at] : Eight<float>{});
          inputs = rounded.codes;
          token_scales = {__shfl_sync(ALL_LANES, rounded.scale, 8 * part),
                          __shfl_sync(ALL_LANES, rounded.scale, 8 * part + 4)};
          own_squares += first + i < blocks ? rounded.squares : 0;
        }
        int dots[4];
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
            : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3])
            : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(inputs.x), "r"(inputs.y), "r"(ROUNDER_BITS));
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const float scale = feature_scales[j / 2] * (j % 2 ? token_scales.y : token_scales.x);
          sums[tile][j] += (__int_as_float(dots[j]) - ROUNDER) * scale;
        }
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
    for (int j = 0; j < 4; j++) partials[warp].sums[8 * tile + 2 * part + j % 2][group + j / 2 * 8] = sums[tile][j];
  }
  if (NORMALIZES && !ROUNDED) {
    own_squares += __shfl_xor_sync(ALL_LANES, own_squares, 1);
    own_squares += __shfl_xor_sync(ALL_LANES, own_squares, 2);
    if (part == 0) partials[warp].squares[group] = own_squares;
  }
  __syncthreads();
  if (threadIdx.x >= 128) return;

#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    float product = 0;
    for (int other = 0; other < warps; other++) {
      product += partials[other].sums[8 * tile + threadIdx.x / 16][threadIdx.x % 16];
      if (NORMALIZES && !ROUNDED) token_squares[tile] += partials[other].squares[threadIdx.x / 16];
    }
    const float neighbour = __shfl_down_sync(ALL_LANES, product, 1);
    const float factor = (NORMALIZES ? rsqrtf(token_squares[tile] / (32 * blocks) + epsilon) : 1) / Codec::SCALE;
    if (finishes && first_token + 8 * tile < tokens) {
      const float result = epilogue(product * factor, GATED ? neighbour * factor : residuals[tile]);
      store(out + (size_t)8 * tile * out_stride, result);
    }
  }
}
