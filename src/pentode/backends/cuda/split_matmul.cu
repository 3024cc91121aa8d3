// A small matrix times a few rows, with any norm before it, in one kernel whose warps split K.
//
// Compiled with outlet.cuh's definitions, and Input, Weights (a codec), COLUMNS, BLOCK_WARPS, BLOCK_TILES, BLOCK_OCTETS,
// RMS_NORM, LAYER_NORM and KEEPS_NORMED.

#include "outlet.cuh"
#include "split_k.cuh"

struct Kind {
  using Codec = Weights;
  static constexpr int K = COLUMNS, WARPS = BLOCK_WARPS, TILES = BLOCK_TILES, OCTETS = BLOCK_OCTETS;
  static constexpr bool HAS_RMS_NORM = RMS_NORM, HAS_LAYER_NORM = LAYER_NORM;
};

constexpr int THREADS = 32 * Kind::WARPS, ACROSS = 4 * Kind::TILES, TOKENS = 8 * Kind::OCTETS;
constexpr int EACH = (TOKENS * ACROSS + THREADS - 1) / THREADS;  // runs of four outputs, for a thread

struct Rows {
  using Element = Input;
  static constexpr int AT_ONCE = LAYER_NORM && Kind::WARPS > 8 ? 2 : 4;  // more would spill beside the norm's vectors

  const Input* x;
  long long x_stride;
  float* normed;
  long long normed_stride;
  const float* bias;
  Output* out;
  long long out_stride;
  int count, n, first_n;
  Outlet outlets[EACH];

  // The residuals are on their way while the matmul runs.
  __device__ void wait() {
    if (HAS_BIAS && threadIdx.x < ACROSS) prefetch(bias + min(first_n + 4 * int(threadIdx.x), n - 1));
    await_previous();
#pragma unroll
    for (int i = 0, run = threadIdx.x; i < EACH; i++, run += THREADS) {
      if (run / ACROSS < count) outlets[i] = {out + run / ACROSS * out_stride, bias, first_n + run % ACROSS * 4, n};
    }
  }

  template <int N>
  __device__ void read(const int (&tokens)[N], const int (&columns)[N], Sixteen<Input> (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i++) {
      values[i] = *reinterpret_cast<const Sixteen<Input>*>(x + min(tokens[i], count - 1) * x_stride + columns[i]);
    }
  }

  // Every thread block has the whole of its tokens' rows, so they share out the slices.
  __device__ void keep(int token, int column, const Sixteen<float>& values) const {
    if (!KEEPS_NORMED || token >= count || min(column / SLICE, gridDim.x - 1) != blockIdx.x) return;
    *reinterpret_cast<Sixteen<float>*>(normed + token * normed_stride + column) = values;
  }
};

extern __shared__ __align__(16) SplitK<Kind> shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
split_matmul(const Input* x, long long x_stride, float* normed, long long normed_stride, const float* norm_weight,
             const float* norm_bias, float epsilon, const char* weights, const float* bias, int tokens, int n,
             Output* out, long long out_stride) {
  const int first_token = TOKENS * blockIdx.y, first_n = 16 * Kind::TILES * blockIdx.x;
  const int count = min(tokens - first_token, TOKENS);
  Rows rows{x + first_token * x_stride, x_stride, normed + first_token * normed_stride, normed_stride, bias,
            out + first_token * out_stride, out_stride, count, n, first_n};
  release_next();
  shared_memory->multiply(weights, {norm_weight, norm_bias, epsilon}, n, first_n, threadIdx.x, rows);
  __syncthreads();
#pragma unroll
  for (int i = 0, run = threadIdx.x; i < EACH; i++, run += THREADS) {
    if (run / ACROSS < count) rows.outlets[i].finish(shared_memory->total(run / ACROSS, run % ACROSS * 4, epsilon));
  }
}
