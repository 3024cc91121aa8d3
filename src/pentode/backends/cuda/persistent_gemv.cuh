// A persistent kernel's GEMV. The first thread blocks take it, and each of their warps makes a few weight rows.
//
// A kind has Codec, N, K, ROWS (for a warp), PADDED_ROWS (a power of two), HAS_RMS_NORM, HAS_LAYER_NORM, EPSILON,
// SENDS_NORMED, HAS_BIAS, GATED, READS_RESIDUAL, RECEIVES_RESIDUAL and epilogue.

#include "layer_norm.cuh"
#include "row_codecs.cuh"

// The input, in shared memory. An RMSNorm's factor is left for the outputs.
template <class Kind> struct Inputs {
  static constexpr unsigned QUADS = Kind::K / 4, ALL_QUADS = TOKENS * QUADS;
  static constexpr int AT_ONCE = smaller((ALL_QUADS + THREADS - 1) / THREADS, 5);
  static_assert(!Kind::HAS_LAYER_NORM || ALL_QUADS <= AT_ONCE * THREADS, "whole rows must fit the registers");

  typename Kind::Codec::template Row<Kind::K> rows[TOKENS];
  union {
    float squares[TOKENS][QUADS / 32];
    Moments<Kind::K, 128, TOKENS> moments;
  };

  __device__ void receive(const Context& ctx, unsigned workers) {
    const Vectors<Kind> vectors{ctx.step.vector};
#pragma unroll 1
    for (unsigned first = ctx.thread; first < ALL_QUADS; first += AT_ONCE * THREADS) {
      float* places[AT_ONCE];
      float4 factors[AT_ONCE], offsets[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const unsigned index = first + i * THREADS < ALL_QUADS ? first + i * THREADS : first, quad = index % QUADS;
        places[i] = ctx.exchange.place(index / QUADS, ctx.step.input + quad * 4);
        if (Kind::HAS_RMS_NORM || Kind::HAS_LAYER_NORM) {
          factors[i] = reinterpret_cast<const float4*>(vectors.norm_weight)[quad];
        }
        if (Kind::HAS_LAYER_NORM) offsets[i] = reinterpret_cast<const float4*>(vectors.norm_bias)[quad];
      }
      alignas(16) float values[AT_ONCE][4];
      ctx.exchange.receive(places, values);
#pragma unroll
      for (int i = 0; i < AT_ONCE && Kind::HAS_LAYER_NORM; i++) {
        const unsigned index = first + i * THREADS;
        if (index < ALL_QUADS) moments.template add<4>(index / QUADS, index % QUADS / 32, values[i], true);
      }
      if (Kind::HAS_LAYER_NORM) moments.template await<smaller(ALL_QUADS, THREADS)>();
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const unsigned index = first + i * THREADS;
        if (index >= ALL_QUADS) continue;
        stage(index / QUADS, index % QUADS, values[i], factors[i], offsets[i]);
        // Every worker has the whole of each row, so they share out the slices.
        if (Kind::SENDS_NORMED && index / 32 % workers == blockIdx.x) {
          ctx.exchange.send(ctx.exchange.place(index / QUADS, ctx.step.second + index % QUADS * 4), values[i]);
        }
      }
    }
    __syncthreads();
  }

  __device__ void stage(unsigned token, unsigned quad, float (&x)[4], float4 factors, float4 offsets) {
    if (Kind::HAS_RMS_NORM) {
      squares[token][quad / 32] = add_lanes<0b11111>(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
      x[0] *= factors.x, x[1] *= factors.y, x[2] *= factors.z, x[3] *= factors.w;
    } else if (Kind::HAS_LAYER_NORM) {
      const Statistics statistics = moments.of(token, Kind::EPSILON);
#pragma unroll
      for (int i = 0; i < 4; i++) x[i] = statistics.normed(x[i], (&factors.x)[i], (&offsets.x)[i]);
    }
    rows[token].stage(quad, x);
  }

  __device__ float factor(int token) const {
    if (!Kind::HAS_RMS_NORM) return 1;
    float total = 0;
#pragma unroll
    for (int i = 0; i < QUADS / 32; i++) total += squares[token][i];
    return rsqrtf(total * (1.f / Kind::K) + Kind::EPSILON);
  }
};

constexpr int RUN = 1;  // sums that a thread ends with

// Which sum of a matmul a thread ends with. Those of one size agree on that, so the residual stays in a register.
template <class Kind> struct Share {
  static constexpr unsigned WORKERS = (Kind::N + BLOCK_WARPS * Kind::ROWS - 1) / (BLOCK_WARPS * Kind::ROWS);
  static constexpr unsigned SHARERS = 32 / (TOKENS * Kind::PADDED_ROWS);  // lanes that end with the same sum

  const unsigned thread, tokens, lane = thread % 32, first_row = (blockIdx.x * BLOCK_WARPS + thread / 32) * Kind::ROWS;
  const unsigned token = lane / SHARERS / Kind::PADDED_ROWS, row = lane / SHARERS % Kind::PADDED_ROWS;
  const unsigned own_n = first_row + row, column = Kind::GATED ? own_n / 2 : own_n;
  const bool sends = lane % SHARERS == 0 && row < Kind::ROWS && own_n < Kind::N && !(Kind::GATED && row % 2);
};

// Returns whether this thread block took part.
template <class Kind> __device__ bool multiply(const Context& ctx, float (&residual)[RUN]) {
  using Codec = typename Kind::Codec;
  constexpr unsigned ROWS = Kind::ROWS, PADDED = Kind::PADDED_ROWS, N = Kind::N;
  constexpr unsigned PIECES = Kind::K / Codec::VALUES;
  constexpr int LOADS = (PIECES + 31) / 32 * ROWS, HELD = smaller(LOADS, 12);
  static_assert(sizeof(Inputs<Kind>) <= STAGE_BYTES);
  const Share<Kind> own{ctx.thread, TOKENS};
  if (blockIdx.x >= own.WORKERS) return false;

  // The lanes go along the warp's rows in laps, and load from each row in turn.
  auto piece_of = [&](int load) { return min(load / ROWS * 32 + own.lane, PIECES - 1); };
  auto fetch = [&](int load) {
    const unsigned row = min(own.first_row + load % ROWS, N - 1);
    return Codec::fetch(ctx.step.matrix, N * PIECES, row * PIECES + piece_of(load));
  };
  typename Codec::Piece held[HELD];
#pragma unroll
  for (int load = 0; load < HELD; load++) held[load] = fetch(load);

  float* const out = ctx.exchange.place(own.token, ctx.step.out + own.column);
  const float bias = Kind::HAS_BIAS ? Vectors<Kind>{ctx.step.vector}.bias[min(own.own_n, N - 1)] : -0.f;
  auto& inputs = *static_cast<Inputs<Kind>*>(ctx.stage);
  const Residual<Kind, RUN> addend(ctx, own, residual);
  inputs.receive(ctx, own.WORKERS);
  addend.await();

  float sums[TOKENS * PADDED] = {};
  typename Codec::Operand operands[TOKENS];
#pragma unroll
  for (int load = 0; load < LOADS; load++) {
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
      if (load % ROWS == 0) operands[t] = inputs.rows[t].operand(piece_of(load));
      float& sum = sums[t * PADDED + load % ROWS];
      const float more = Codec::dot(held[load % HELD], operands[t], sum);
      sum = load / ROWS * 32 + own.lane < PIECES ? more : sum;
    }
    if (load + HELD < LOADS) held[load % HELD] = fetch(load + HELD);
  }
  const float factor = inputs.factor(own.token);
  add_and_share<TOKENS * PADDED>(sums, own.lane);
  const float product = sums[0] * factor + bias;
  const float second = Kind::GATED ? __shfl_down_sync(ALL_LANES, product, own.SHARERS) : residual[0];
  const float result = Kind::epilogue(product, second);
  if (own.sends) ctx.exchange.send(out, {result});
  if (Kind::READS_RESIDUAL) residual[0] = result;
  prefetch_ahead(ctx, blockIdx.x, own.WORKERS);
  return true;
}
