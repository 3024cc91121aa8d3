// A small matrix times a few rows, with any norm before it, in one kernel whose warps split K.
//
// Compiled with outlet.cuh's definitions, and Input, Weights (a codec), COLUMNS, BLOCK_WARPS, BLOCK_TILES, BLOCK_OCTETS
// and HAS_NORM.

#include "outlet.cuh"
#include "split_k.cuh"

struct Kind {
  using Codec = Weights;
  static constexpr int K = COLUMNS, WARPS = BLOCK_WARPS, TILES = BLOCK_TILES, OCTETS = BLOCK_OCTETS;
  static constexpr bool NORMALIZES = HAS_NORM;
};

constexpr int THREADS = 32 * Kind::WARPS, ACROSS = 4 * Kind::TILES, TOKENS = 8 * Kind::OCTETS;
constexpr int EACH = (TOKENS * ACROSS + THREADS - 1) / THREADS;  // runs of four outputs, for a thread

struct Rows {
  using Element = Input;
  static constexpr int AT_ONCE = 4;

  const Input* x;
  long long x_stride;
  Output* out;
  long long out_stride;
  int count, n, first_n;
  Outlet outlets[EACH];

  // The residuals are on their way while the matmul runs.
  __device__ void wait() {
    await_previous();
#pragma unroll
    for (int i = 0, run = threadIdx.x; i < EACH; i++, run += THREADS) {
      if (run / ACROSS < count) outlets[i] = {out + run / ACROSS * out_stride, first_n + run % ACROSS * 4, n};
    }
  }

  template <int N>
  __device__ void read(const int (&tokens)[N], const int (&columns)[N], Sixteen<Input> (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i++) {
      values[i] = *reinterpret_cast<const Sixteen<Input>*>(x + min(tokens[i], count - 1) * x_stride + columns[i]);
    }
  }
};

extern __shared__ __align__(16) SplitK<Kind> shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
split_matmul(const Input* x, long long x_stride, const float* norm, float epsilon, const char* weights, int tokens,
             int n, Output* out, long long out_stride) {
  const int first_token = TOKENS * blockIdx.y, first_n = 16 * Kind::TILES * blockIdx.x;
  const int count = min(tokens - first_token, TOKENS);
  Rows rows{x + first_token * x_stride, x_stride, out + first_token * out_stride, out_stride, count, n, first_n};
  release_next();
  shared_memory->multiply(weights, norm, n, first_n, threadIdx.x, rows);
  __syncthreads();
#pragma unroll
  for (int i = 0, run = threadIdx.x; i < EACH; i++, run += THREADS) {
    if (run / ACROSS < count) rows.outlets[i].finish(shared_memory->total(run / ACROSS, run % ACROSS * 4, epsilon));
  }
}
