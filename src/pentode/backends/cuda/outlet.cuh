// A matmul's bias and epilogue, and the store of its results.
//
// Compiled with these defined: Output (an element type), HAS_BIAS, GATED, READS_RESIDUAL and EPILOGUE (a body).

#include "common.cuh"

__device__ float epilogue(float first, float second) { EPILOGUE }

// Four adjacent sums make one run of the output, which may be cut short or lie off its boundary.
constexpr int RUN = GATED ? 2 : 4;
struct alignas(RUN * sizeof(Output)) Run { Output at[RUN]; };

// Making one reads its biases and residuals, so that several can be on their way at once.
struct Outlet {
  Output* out = nullptr;
  int count = 0;
  bool is_whole = false;
  Run run = {};
  float4 biases = {};

  Outlet() = default;

  __device__ Outlet(Output* row, const float* bias, int first_n, int n)
      : out(row + first_n / 4 * RUN), count((n - first_n) / (4 / RUN)),
        is_whole(count >= RUN && reinterpret_cast<size_t>(out) % sizeof(Run) == 0) {
    if (READS_RESIDUAL && is_whole) run = *reinterpret_cast<const Run*>(out);
#pragma unroll
    for (int i = 0; i < 4 && HAS_BIAS; i++) (&biases.x)[i] = bias[min(first_n + i, n - 1)];
  }

  __device__ void finish(float4 four) {
    if (HAS_BIAS) four = four + biases;
    const float products[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      if (READS_RESIDUAL && !is_whole && i < count) run.at[i] = out[i];
      store(run.at + i, epilogue(products[i * 4 / RUN], GATED ? products[2 * i % 4 + 1] : widen(run.at[i])));
      if (!is_whole && i < count) out[i] = run.at[i];
    }
    if (is_whole) *reinterpret_cast<Run*>(out) = run;
  }
};
