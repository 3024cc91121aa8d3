// A persistent kernel's product. The first thread blocks take it, and each of their warps makes a few features.
//
// A kind has Codec, FEATURES, DEPTH, ROWS (for a warp), PADDED_ROWS (a power of two), NORMALIZES, EPSILON, GATED,
// READS_RESIDUAL and epilogue.

#include "row_codecs.cuh"

// The input, in shared memory. The norm's factor is left for the outputs.
template <class Kind> struct Inputs {
  static constexpr unsigned QUADS = Kind::DEPTH / 4, ALL_QUADS = TOKENS * QUADS;
  static constexpr int AT_ONCE = smaller((ALL_QUADS + THREADS - 1) / THREADS, 5);

  typename Kind::Codec::template Row<Kind::DEPTH> rows[TOKENS];
  float squares[TOKENS][QUADS / 32];

  __device__ void receive(const Turn& turn) {
#pragma unroll 1
    for (unsigned first = turn.thread; first < ALL_QUADS; first += AT_ONCE * THREADS) {
      unsigned* places[AT_ONCE];
      float4 norms[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const unsigned index = first + i * THREADS < ALL_QUADS ? first + i * THREADS : first;
        places[i] = turn.mail.place(index / QUADS, turn.step.input + index % QUADS * 4);
        if (Kind::NORMALIZES) norms[i] = reinterpret_cast<const float4*>(turn.step.vector)[index % QUADS];
      }
      float values[AT_ONCE][4];
      turn.mail.receive(places, values);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const unsigned index = first + i * THREADS;
        if (index < ALL_QUADS) stage(index / QUADS, index % QUADS, values[i], norms[i]);
      }
    }
    __syncthreads();
  }

  __device__ void stage(unsigned token, unsigned quad, float (&x)[4], float4 norm) {
    if (Kind::NORMALIZES) {
      squares[token][quad / 32] = add_lanes<0b11111>(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
      x[0] *= norm.x, x[1] *= norm.y, x[2] *= norm.z, x[3] *= norm.w;
    }
    rows[token].stage(quad, x);
  }

  __device__ float factor(int token) const {
    if (!Kind::NORMALIZES) return 1;
    float total = 0;
#pragma unroll
    for (int i = 0; i < QUADS / 32; i++) total += squares[token][i];
    return rsqrtf(total * (1.f / Kind::DEPTH) + Kind::EPSILON);
  }
};

__device__ void prefetch_ahead(const Turn& turn, unsigned workers) {
  if (turn.thread < THREADS - 3) return;
  const auto [start, bytes] = turn.step.ahead[THREADS - 1 - turn.thread];
  const int share = (unsigned(bytes) + 256 * workers - 1) / (256 * workers) * 256, first = share * blockIdx.x;
  if (first < bytes) prefetch_run(start + first, min(share, int(bytes) - first));
}

// Which sum of a product a thread ends with. Those of one size agree on that, so the residual stays in a register.
template <class Kind> struct Share {
  static constexpr unsigned WORKERS = (Kind::FEATURES + WARPS * Kind::ROWS - 1) / (WARPS * Kind::ROWS);
  static constexpr unsigned SHARERS = 32 / (TOKENS * Kind::PADDED_ROWS);  // lanes that end with the same sum

  const unsigned thread, lane = thread % 32, first_row = (blockIdx.x * WARPS + thread / 32) * Kind::ROWS;
  const unsigned token = lane / SHARERS / Kind::PADDED_ROWS, row = lane / SHARERS % Kind::PADDED_ROWS;
  const unsigned feature = first_row + row, column = Kind::GATED ? feature / 2 : feature;
  const bool sends = lane % SHARERS == 0 && row < Kind::ROWS && feature < Kind::FEATURES && !(Kind::GATED && row % 2);
};

// Returns whether this thread block took part.
template <class Kind> __device__ bool multiply(const Turn& turn, float& residual) {
  using Codec = typename Kind::Codec;
  constexpr unsigned ROWS = Kind::ROWS, PADDED = Kind::PADDED_ROWS, FEATURES = Kind::FEATURES;
  constexpr unsigned PIECES = Kind::DEPTH / Codec::VALUES;
  constexpr int LOADS = (PIECES + 31) / 32 * ROWS, HELD = smaller(LOADS, 12);
  static_assert(sizeof(Inputs<Kind>) <= STAGE_BYTES);
  const Share<Kind> own{turn.thread};
  if (blockIdx.x >= own.WORKERS) return false;

  // The lanes go along the warp's rows in laps, and load from each row in turn.
  auto piece_of = [&](int load) { return min(load / ROWS * 32 + own.lane, PIECES - 1); };
  auto fetch = [&](int load) {
    const unsigned row = min(own.first_row + load % ROWS, FEATURES - 1);
    return Codec::fetch(turn.step.matrix, FEATURES * PIECES, row * PIECES + piece_of(load));
  };
  typename Codec::Piece held[HELD];
#pragma unroll
  for (int load = 0; load < HELD; load++) held[load] = fetch(load);

  unsigned* const out = turn.mail.place(own.token, turn.step.out + own.column);
  auto& inputs = *static_cast<Inputs<Kind>*>(turn.stage);
  inputs.receive(turn);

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
  const float product = sums[0] * factor;
  const float second = Kind::GATED ? __shfl_down_sync(ALL_LANES, product, own.SHARERS) : residual;
  const float result = Kind::epilogue(product, second);
  if (own.sends) turn.mail.send(out, result);
  if (Kind::READS_RESIDUAL) residual = result;
  prefetch_ahead(turn, own.WORKERS);
  return true;
}
