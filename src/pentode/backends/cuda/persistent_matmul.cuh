// A persistent kernel's matmul. Thread blocks from FIRST on take it, each with a few tiles of weight rows.
//
// A kind has split_k.cuh's members, and FIRST, N, EPSILON, GATED, READS_RESIDUAL and epilogue.

#include "split_k.cuh"

// A step's input, from the exchange. Lanes of tokens that do not exist ask for nothing.
struct Received {
  using Element = ::Element;
  static constexpr int AT_ONCE = 8 / sizeof(Element);

  const Context& ctx;

  __device__ void wait() const {}

  template <int N>
  __device__ void read(const int (&tokens)[N], const int (&columns)[N], Sixteen<Element> (&values)[N]) const {
    Element* places[N];
#pragma unroll
    for (int i = 0; i < N; i++) places[i] = ctx.exchange.place(tokens[0], ctx.step.input + columns[i]), values[i] = {};
    if (tokens[0] < ctx.exchange.tokens) ctx.exchange.receive(places, values);
    __syncwarp();
  }
};

constexpr int RUN = 4;  // sums that a thread ends with

// Which four sums of a matmul a thread ends with. Those of one size agree on that, so the residual stays in registers.
template <class Kind> struct Share {
  static constexpr unsigned ROWS = 16 * Kind::TILES, WORKERS = (Kind::N + ROWS - 1) / ROWS;

  const unsigned thread, tokens, token = thread / (ROWS / 4), row = thread % (ROWS / 4) * 4;
  const unsigned worker = blockIdx.x - Kind::FIRST, own_n = worker * ROWS + row, column = Kind::GATED ? own_n / 2 : own_n;
  const bool sends = worker < WORKERS && token < tokens && own_n < Kind::N;
};

// Returns whether this thread block took part.
template <class Kind> __device__ bool multiply(const Context& ctx, float (&residual)[RUN]) {
  static_assert(sizeof(SplitK<Kind>) <= STAGE_BYTES && Kind::OCTETS == 1);
  const Share<Kind> own{ctx.thread, unsigned(ctx.exchange.tokens)};
  if (own.worker >= own.WORKERS) return false;
  Element* const out = ctx.exchange.place(own.token, ctx.step.out + own.column);
  auto& partials = *static_cast<SplitK<Kind>*>(ctx.stage);
  Received input{ctx};
  partials.multiply(ctx.step.matrix, ctx.step.vector, Kind::N, own.worker * own.ROWS, ctx.thread, input);
  __syncthreads();
  if (own.sends) {
    const float4 four = partials.total(own.token, own.row, Kind::EPSILON);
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
