// Q8_1 blocks times Q4_0 blocks, both as GGML stores them, with each pair's exact sum scaled in float32.
//
// Blocks of 18 bytes suit no load, so a thread block copies runs of them to a ring of stages, and its warps pick them
// apart there. A warp has TILES of 16 weight rows and OCTETS of tokens, and the warps are a grid of ACROSS by DOWN by
// SHARERS, which split each run of RUN blocks. Compiled with those, STAGES, and Word: the widest type that every row's
// address and length allow.

#include "common.cuh"

constexpr int Q4_BYTES = 18, Q8_BYTES = 36, OWN_BLOCKS = RUN / SHARERS;
constexpr int THREADS = 32 * ACROSS * DOWN * SHARERS, TILE_N = 16 * TILES * ACROSS, TOKENS = 8 * OCTETS * DOWN;
static_assert(OWN_BLOCKS % 2 == 0, "a warp's first block must start on a word");

template <int ROWS, int BLOCK_BYTES> struct alignas(16) Staged {
  static constexpr int BYTES = RUN * BLOCK_BYTES, WORDS = BYTES / sizeof(Word);
  static constexpr int STRIDE = BYTES / 4 | 4;  // an odd number of 16 bytes, so that the groups read different banks
  unsigned words[ROWS * STRIDE];

  // Past the last block come zeros, whose scales make them count for nothing.
  __device__ void fetch(const char* first_row, long long stride, int count, int run, int blocks) {
    const int present = min(blocks - run * RUN, RUN) * BLOCK_BYTES / int(sizeof(Word));
    first_row += (long long)run * BYTES;
#pragma unroll 4
    for (unsigned index = threadIdx.x; index < min(count, ROWS) * WORDS; index += THREADS) {
      const int row = index / WORDS, word = index % WORDS;
      const Word* from = reinterpret_cast<const Word*>(first_row + row * stride) + min(word, present - 1);
      Word* to = reinterpret_cast<Word*>(words + row * STRIDE) + word;
      if constexpr (sizeof(Word) < 4) *to = word < present ? *from : Word{};
      else copy(to, from, word < present ? sizeof(Word) : 0);
    }
  }

  // A warp's blocks, from some row on.
  struct View {
    const unsigned* words;

    __device__ float scale(int row, int block) const {
      return widen(reinterpret_cast<const float16*>(words + row * STRIDE)[block * BLOCK_BYTES / 2]);
    }

    // The `index`th four bytes after the block's header.
    __device__ unsigned codes(int row, int block, int index) const {
      const int start = block * BLOCK_BYTES + BLOCK_BYTES % 16;
      const unsigned* word = words + row * STRIDE + start / 4 + index;
      return start % 4 ? __funnelshift_r(word[0], word[1], 16) : word[0];
    }
  };

  __device__ View view(int row, int sharer) const { return {words + row * STRIDE + sharer * OWN_BLOCKS * BLOCK_BYTES / 4}; }
};

using Weights = Staged<TILE_N, Q4_BYTES>;
using Inputs = Staged<TOKENS, Q8_BYTES>;

union Shared {
  struct { Weights weights; Inputs inputs; } stages[STAGES];
  float sums[SHARERS][TOKENS][TILE_N + 4];
};

extern __shared__ __align__(16) Shared shared_memory[];

__device__ void multiply(Weights::View weights, Inputs::View inputs, int block, float (&sums)[TILES][OCTETS][4]) {
  const int group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  uint2 columns[OCTETS];
  float2 column_scales[OCTETS];
#pragma unroll
  for (int i = 0; i < OCTETS; i++) {
    columns[i] = {inputs.codes(8 * i + group, block, part), inputs.codes(8 * i + group, block, part + 4)};
    column_scales[i] = {inputs.scale(8 * i + 2 * part, block), inputs.scale(8 * i + 2 * part + 1, block)};
  }
#pragma unroll
  for (int tile = 0, row = group; tile < TILES; tile++, row += 16) {
    const uint2 top = signed_nibbles(weights.codes(row, block, part));
    const uint2 bottom = signed_nibbles(weights.codes(row + 8, block, part));
    const float2 scales = {weights.scale(row, block), weights.scale(row + 8, block)};
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      int dots[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
      multiply_block(top, bottom, columns[i], dots);
      add_scaled<float16>(dots, scales, column_scales[i], sums[tile][i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
block_matmul(const char* a, long long a_batch, long long a_stride, const char* b, long long b_batch,
              long long b_stride, float* out, int tokens, int n, int blocks, int sharers) {
  const unsigned down = (tokens + TOKENS - 1) / TOKENS, across = (n + TILE_N - 1) / TILE_N, matrix = blockIdx.x / down / across;
  const int first_token = blockIdx.x % down * TOKENS, first_n = blockIdx.x / down % across * TILE_N;
  const int warp = threadIdx.x / 32, sharer = warp % SHARERS, runs = (blocks + RUN - 1) / RUN;
  const int own_n = warp / SHARERS % ACROSS * 16 * TILES, own_token = warp / SHARERS / ACROSS * 8 * OCTETS;
  a += matrix * a_batch + first_token * a_stride;
  b += matrix / sharers * b_batch + first_n * b_stride;
  auto fetch = [&](int run) {
    if (run < runs) {
      shared_memory->stages[run % STAGES].weights.fetch(b, b_stride, n - first_n, run, blocks);
      shared_memory->stages[run % STAGES].inputs.fetch(a, a_stride, tokens - first_token, run, blocks);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  release_next();
  await_previous();
  for (int run = 0; run < STAGES - 1; run++) fetch(run);

  float sums[TILES][OCTETS][4] = {};  // those of rows and tokens that do not exist are never stored
  for (int run = 0; run < runs; run++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    fetch(run + STAGES - 1);
    const auto& [weights, inputs] = shared_memory->stages[run % STAGES];
#pragma unroll
    for (int block = 0; block < OWN_BLOCKS; block++) {
      multiply(weights.view(own_n, sharer), inputs.view(own_token, sharer), block, sums);
    }
  }

  __syncthreads();
  const int group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < TILES * OCTETS * 4; i++) {
    const int tile = i / 4 / OCTETS, octet = i / 4 % OCTETS, j = i % 4;
    shared_memory->sums[sharer][own_token + 8 * octet + 2 * part + j % 2][own_n + 16 * tile + group + j / 2 * 8] = sums[tile][octet][j];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < min(tokens - first_token, TOKENS) * TILE_N; i += THREADS) {
    const int token = i / TILE_N, column = i % TILE_N;
    float total = 0;
#pragma unroll
    for (int other = 0; other < SHARERS; other++) total += shared_memory->sums[other][token][column];
    if (column < n - first_n) out[((size_t)matrix * tokens + first_token + token) * n + first_n + column] = total / 16;
  }
}
