// What a persistent kernel's matmuls and attention share.

#include "common.cuh"
#include "exchange.cuh"

constexpr int BLOCK_WARPS = 16, THREADS = 32 * BLOCK_WARPS;

// As persistent.py packs it.
struct Step {
  char* matrix;                                             // weights, or keys and values
  const float* vector;                                      // a matmul's `Vectors`, or attention's bias
  struct { const char* start; long long bytes; } ahead[3];  // what a later step will read; the last is in the exchange
  int kind, input, second, out;                             // the last three are columns of the exchange
};

// One thread's part in one step.
struct Context {
  const Step& step;
  const Exchange exchange;
  void* stage;  // shared memory, which the step after the next will overwrite
  unsigned thread;
};

// Those of a matmul that it has, end to end, so that one range prefetches them.
template <class Kind> struct Vectors {
  static constexpr int BEFORE_BIAS = (Kind::HAS_RMS_NORM + 2 * Kind::HAS_LAYER_NORM) * Kind::K;

  const float *norm_weight, *norm_bias = norm_weight + Kind::K, *bias = norm_weight + BEFORE_BIAS;
};

// A thread's share of the residual stream stays in its registers, unless a LayerNorm's result has replaced it. That is
// asked for beside the weights, and has usually come by the time they are ready.
template <class Kind, int N> struct Residual {
  const Exchange& exchange;
  float (&values)[N];
  const float* from = nullptr;

  template <class Share> __device__ Residual(const Context& ctx, const Share& own, float (&values)[N])
      : exchange(ctx.exchange), values(values) {
    if (!Kind::RECEIVES_RESIDUAL || !own.sends) return;
    from = exchange.place<float>(own.token, ctx.step.second, own.column);
    exchange.peek(from, values);
  }

  __device__ void await() const {
    if (Kind::RECEIVES_RESIDUAL && from) exchange.await(from, values);
    if (Kind::RECEIVES_RESIDUAL) __syncwarp();
  }
};

// The last threads of a step's workers share out the ranges that it names.
__device__ void prefetch_ahead(const Context& ctx, unsigned worker, unsigned workers) {
  constexpr unsigned LANES = __CUDA_ARCH__ >= 900 ? 1 : 32;  // for a range: Hopper takes it in one instruction
  if (ctx.thread < THREADS - 3 * LANES) return;
  const unsigned range = (THREADS - 1 - ctx.thread) / LANES;
  const auto [start, bytes] = ctx.step.ahead[range];
  const int share = (unsigned(bytes) + 256 * workers - 1) / (256 * workers) * 256, first = share * worker;
  const int count = min(share, int(bytes) - first);
  const char* base = range == 2 ? reinterpret_cast<const char*>(ctx.exchange.elements) + size_t(start) : start;
  if (LANES == 1 && count > 0) prefetch_run(base + first, count);
  for (int byte = ctx.thread % 32 * 64; LANES > 1 && byte < count; byte += 32 * 64) prefetch(base + first + byte);
}

// Each lane gives N sums, and the lanes whose numbers differ in the bits from HIGH down to LOW add theirs up. They
// halve the sums among them as they go, so the top bits of a lane's number say whose totals it is left with.
template <int N, int HIGH = 16, int LOW = 1> __device__ void add_and_share(float* sums, unsigned lane) {
  if constexpr (N == 1) {
    sums[0] = add_lanes<2 * HIGH - LOW>(sums[0]);
  } else {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      const float lower = sums[i], upper = sums[i + N / 2];
      sums[i] = (lane & HIGH ? upper : lower) + __shfl_xor_sync(ALL_LANES, lane & HIGH ? lower : upper, HIGH);
    }
    if constexpr (HIGH > LOW) add_and_share<N / 2, HIGH / 2, LOW>(sums, lane);
  }
}
