// A LayerNorm's statistics, for rows whose slices are in the registers of different warps.
//
// Unlike an RMSNorm it cannot wait for the matmul's outputs: rounding a row whose mean is large would lose its
// deviations. For the same reason each slice's squares are taken about its own mean, and then merged as Chan et al. do.

#include "common.cuh"

struct Statistics {
  float mean, factor;

  __device__ float normed(float x, float weight, float bias) const { return (x - mean) * factor * weight + bias; }
};

// In shared memory, for rows of K in slices of WIDTH. The last slice may be short.
template <int K, int WIDTH, int ROWS> struct Moments {
  static constexpr int SLICES = (K + WIDTH - 1) / WIDTH;

  float2 slices[SLICES][ROWS];  // the mean, and the sum of squares about it

  // Adjacent lanes give N values each, which are zeros past the row's end.
  template <int N, class Values> __device__ void add(int row, int slice, const Values& values, bool exists) {
    constexpr int LANES = WIDTH / N;
    float sums[2] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < N; i++) sums[i % 2] += values[i];
    const float inverse = K % WIDTH && slice == SLICES - 1 ? 1.f / (K - (SLICES - 1) * WIDTH) : 1.f / WIDTH;
    const float mean = add_lanes<LANES - 1>(sums[0] + sums[1]) * inverse;
#pragma unroll
    for (int i = 0; i < N; i++) squares[i % 2] += (values[i] - mean) * (values[i] - mean);
    const float total = add_lanes<LANES - 1>(exists ? squares[0] + squares[1] : 0);
    if (exists && threadIdx.x % LANES == 0) slices[slice][row] = {mean, total};
  }

  // Once the first threads have added every slice. The others need not come.
  template <int THREADS> static __device__ void await() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

  // A whole warp calls it, and each four adjacent lanes ask for one row.
  __device__ Statistics of(int row, float epsilon) const {
    constexpr int EACH = (SLICES + 3) / 4;
    float2 own[EACH];
    float counts[EACH], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int slice = 4 * i + threadIdx.x % 4;
      const bool is_whole = 4 * (i + 1) * WIDTH <= K;
      own[i] = is_whole || slice < SLICES ? slices[slice][row] : float2{};
      counts[i] = is_whole ? WIDTH : min(max(K - slice * WIDTH, 0), WIDTH);
      sum += counts[i] * own[i].x;
    }
    const float mean = add_lanes<0b11>(sum) * (1.f / K);
#pragma unroll
    for (int i = 0; i < EACH; i++) squares += own[i].y + counts[i] * (own[i].x - mean) * (own[i].x - mean);
    return {mean, rsqrtf(add_lanes<0b11>(squares) * (1.f / K) + epsilon)};
  }
};
