// A persistent kernel's matmul. Thread blocks from FIRST on take it, each with a few tiles of weight rows.
//
// A kind has split_k.cuh's members, and Input and Output (types in the exchange), FIRST, N, EPSILON, SENDS_NORMED,
// HAS_BIAS, GATED, READS_RESIDUAL, RECEIVES_RESIDUAL and epilogue.

#include "split_k.cuh"

constexpr int RUN = 4;  // sums that a thread ends with

// Which four sums of a matmul a thread ends with. Those of one size agree on that, so the residual stays in registers.
template <class Kind> struct Share {
  static constexpr unsigned ROWS = 16 * Kind::TILES, WORKERS = (Kind::N + ROWS - 1) / ROWS;

  const unsigned thread, tokens, token = thread / (ROWS / 4), row = thread % (ROWS / 4) * 4;
  const unsigned worker = blockIdx.x - Kind::FIRST, own_n = worker * ROWS + row, column = Kind::GATED ? own_n / 2 : own_n;
  const bool sends = worker < WORKERS && token < tokens && own_n < Kind::N;
};

// A step's input, from the exchange. Lanes of tokens that do not exist ask for nothing.
template <class Kind> struct Received {
  using Element = typename Kind::Input;
  static constexpr int AT_ONCE = 8 / sizeof(Element);
  static constexpr int PIECES = sizeof(Element) > sizeof(::Element) ? 4 : 1;  // in which sixteen elements lie

  const Context& ctx;
  const Share<Kind>& own;
  const Residual<Kind, RUN> residual;

  __device__ void wait() const { residual.await(); }

  template <int N>
  __device__ void read(const int (&tokens)[N], const int (&columns)[N], Sixteen<Element> (&values)[N]) const {
    struct alignas(16) Piece { Element at[16 / PIECES]; };
    Element* places[N * PIECES];
#pragma unroll
    for (int i = 0; i < N * PIECES; i++) {
      places[i] = ctx.exchange.place<Element>(tokens[0], ctx.step.input, columns[i / PIECES])
                  + i % PIECES * Exchange::QUAD_STRIDE;
      values[i / PIECES] = {};
    }
    if (tokens[0] < own.tokens) ctx.exchange.receive(places, reinterpret_cast<Piece (&)[N * PIECES]>(values));
    __syncwarp();
  }

  // Every worker has the whole of each row, so they share out the slices.
  __device__ void keep(int token, int column, const Sixteen<float>& normed) const {
    if (!Kind::SENDS_NORMED || token >= own.tokens || column / SLICE % own.WORKERS != own.worker) return;
    float* const to = ctx.exchange.place<float>(token, ctx.step.second, column);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      ctx.exchange.send(to + i * Exchange::QUAD_STRIDE,
                        {normed[4 * i], normed[4 * i + 1], normed[4 * i + 2], normed[4 * i + 3]});
    }
  }
};

// Returns whether this thread block took part.
template <class Kind> __device__ bool multiply(const Context& ctx, float (&residual)[RUN]) {
  static_assert(sizeof(SplitK<Kind>) <= STAGE_BYTES && Kind::OCTETS == 1);
  const Share<Kind> own{ctx.thread, unsigned(ctx.exchange.tokens)};
  if (own.worker >= own.WORKERS) return false;
  auto* const out = ctx.exchange.place<typename Kind::Output>(own.token, ctx.step.out, own.column);
  auto& partials = *static_cast<SplitK<Kind>*>(ctx.stage);
  const Vectors<Kind> vectors{ctx.step.vector};
  const float4 biases =
      Kind::HAS_BIAS && own.sends ? *reinterpret_cast<const float4*>(vectors.bias + own.own_n) : float4{};
  const Norm norm{vectors.norm_weight, vectors.norm_bias, Kind::EPSILON};
  Received<Kind> input{ctx, own, {ctx, own, residual}};
  partials.multiply(ctx.step.matrix, norm, Kind::N, own.worker * own.ROWS, ctx.thread, input);
  __syncthreads();
  if (own.sends) {
    float4 four = partials.total(own.token, own.row, Kind::EPSILON);
    if (Kind::HAS_BIAS) four = four + biases;
    float results[Kind::GATED ? 2 : 4];
#pragma unroll
    for (int i = 0; i < (Kind::GATED ? 2 : 4); i++) {
      results[i] = Kind::GATED ? Kind::epilogue((&four.x)[2 * i], (&four.x)[2 * i + 1])
                               : Kind::epilogue((&four.x)[i], residual[i]);
      if (Kind::READS_RESIDUAL) residual[i] = results[i];
    }
    ctx.exchange.send(out, results);
  }
  prefetch_ahead(ctx, own.worker, own.WORKERS);
  return true;
}
