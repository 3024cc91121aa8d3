// Q8_1 blocks times Q4_0 blocks, both as GGML stores them. A thread block makes 16 weight rows of 8 tokens.
//
// Blocks of 18 bytes suit no load, so each warp copies a run of them to shared memory and picks them apart there.
// Compiled with WARPS, and Word: the widest type that every row's address and length allow.

#include "common.cuh"

constexpr int RUN = 8;  // blocks
constexpr int Q4_BYTES = 18, Q8_BYTES = 36;

template <int ROWS, int BLOCK_BYTES> struct alignas(16) Staged {
  static constexpr int BYTES = RUN * BLOCK_BYTES, WORDS = BYTES / sizeof(Word), EACH = (ROWS * WORDS + 31) / 32;
  unsigned rows[ROWS][BYTES / 4 | 4];  // an odd number of 16 bytes, so that the groups read different banks

  // Past the last block come zeros, whose scales make them count for nothing.
  struct Held { Word words[EACH] = {}; };

  static __device__ Held fetch(const char* first_row, long long stride, int count, int run, int blocks) {
    Held held;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int index = 32 * i + threadIdx.x % 32, row = index / WORDS;
      const long long offset = (long long)run * BYTES + index % WORDS * sizeof(Word);
      if (row < min(count, ROWS) && offset < (long long)blocks * BLOCK_BYTES) {
        held.words[i] = *reinterpret_cast<const Word*>(first_row + row * stride + offset);
      }
    }
    return held;
  }

  __device__ void take(const Held& held) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int index = 32 * i + threadIdx.x % 32;
      if (index < ROWS * WORDS) reinterpret_cast<Word*>(rows[index / WORDS])[index % WORDS] = held.words[i];
    }
  }

  __device__ float scale(int row, int block) const {
    return widen(reinterpret_cast<const float16*>(rows[row])[block * BLOCK_BYTES / 2]);
  }

  // The `index`th four bytes after the block's header.
  __device__ unsigned codes(int row, int block, int index) const {
    const int start = block * BLOCK_BYTES + BLOCK_BYTES % 16;
    const unsigned* word = rows[row] + start / 4 + index;
    return start % 4 ? __funnelshift_r(word[0], word[1], 16) : word[0];
  }
};

using Weights = Staged<16, Q4_BYTES>;
using Inputs = Staged<8, Q8_BYTES>;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
block_matmul(const char* a, long long a_batch, long long a_stride, const char* b, long long b_batch,
              long long b_stride, float* out, int tokens, int n, int blocks, int sharers) {
  __shared__ union { struct { Weights weights; Inputs inputs; }; float sums[8][16]; } warps[WARPS];
  auto& own = warps[threadIdx.x / 32];
  const int group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  const unsigned down = (tokens + 7) / 8, across = (n + 15) / 16, matrix = blockIdx.x / down / across;
  const int first_token = blockIdx.x % down * 8, first_n = blockIdx.x / down % across * 16;
  a += matrix * a_batch + first_token * a_stride;
  b += matrix / sharers * b_batch + first_n * b_stride;

  float sums[4] = {};
  for (int run = threadIdx.x / 32; run * RUN < blocks; run += WARPS) {
    const auto weights = Weights::fetch(b, b_stride, n - first_n, run, blocks);
    const auto inputs = Inputs::fetch(a, a_stride, tokens - first_token, run, blocks);
    own.weights.take(weights);
    own.inputs.take(inputs);
    __syncwarp();
#pragma unroll
    for (int block = 0; block < RUN; block++) {
      int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
      multiply_block(signed_nibbles(own.weights.codes(group, block, part)),
                     signed_nibbles(own.weights.codes(group + 8, block, part)),
                     {own.inputs.codes(group, block, part), own.inputs.codes(group, block, part + 4)}, dots);
      add_scaled(dots, {own.weights.scale(group, block), own.weights.scale(group + 8, block)},
                 {own.inputs.scale(2 * part, block), own.inputs.scale(2 * part + 1, block)}, sums);
    }
    __syncwarp();
  }

#pragma unroll
  for (int j = 0; j < 4; j++) own.sums[2 * part + j % 2][group + j / 2 * 8] = sums[j];
  __syncthreads();
  const int row = threadIdx.x / 16, column = threadIdx.x % 16;
  if (row < min(8, tokens - first_token) && column < n - first_n) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += warps[warp].sums[row][column];
    out[((size_t)matrix * tokens + first_token + row) * n + first_n + column] = total / 16;
  }
}
