// A tile of a tiled matmul's output: where it lies, who holds its sums, and how they are stored.

struct Tile {
  int first_n, first_token;
  int top;  // its first token that no other tile has

  // TMA is slow to make up rows past the end, so the last tile overlaps the one before. A lone tile's box has only the
  // rows that exist: the sums of the others are never stored.
  static __device__ Tile numbered(unsigned number, int tokens, int n) {
    const unsigned across = (n + CLUSTER * TILE_N - 1) / (CLUSTER * TILE_N);
    const int start = number / across * TOKENS, first_token = min(start, max(tokens - TOKENS, 0));
    return {int((number % across * CLUSTER + blockIdx.x % CLUSTER) * TILE_N), first_token, start - first_token};
  }
};

// The instruction's rows g and g + 8 are given weight rows 2g and 2g + 1, so that a lane's sums are adjacent outputs.
struct Place {
  const unsigned part = threadIdx.x % 4, row = threadIdx.x / 4 * 2;
};

// Of the lane's two weight rows. Adding minus zero changes nothing, so the compiler leaves it out.
__device__ float2 biases_of(const Tile& tile, const float* bias, int n) {
  const int own_n = tile.first_n + Place().row;
  return HAS_BIAS ? float2{bias[min(own_n, n - 1)], bias[min(own_n + 1, n - 1)]} : float2{-0.f, -0.f};
}

// Straight from the registers. sums[4 * j + 2 * half + t] is for the lane's weight row `half` and token 8j + 2 * part + t.
template <bool IS_PLAIN>
__device__ void store_tile(const float (&sums)[SUMS], float2 biases, const Tile& tile, Output* out, long long stride,
                           int tokens, int n) {
  constexpr int WIDTH = GATED ? 1 : 2, AT_ONCE = smaller(TOKENS / 4, TOKENS % 64 ? 4 : 16);
  struct alignas(WIDTH * sizeof(Output)) Outputs { Output at[WIDTH]; };
  const Place at;
  const int own_n = tile.first_n + at.row, height = min(TOKENS, tokens);
  if (own_n >= n) return;
  out += (tile.first_token + 2 * at.part) * stride + own_n / (2 / WIDTH);
  auto offset = [](int i) { return i / 2 * 8 + i % 2; };
  auto product = [&](int i, int half) { return sums[i / 2 * 4 + i % 2 + 2 * half] * SHORTFALL + (&biases.x)[half]; };
  auto is_own = [&](int i) { return tile.top <= offset(i) + 2 * at.part && offset(i) + 2 * at.part < height; };
  auto move = [&](int i, Outputs& to, const Outputs& from) {
    if (IS_PLAIN) to = from;
    else if (is_own(i)) {
      to.at[0] = from.at[0];
      if (WIDTH == 2 && own_n + 1 < n) to.at[WIDTH - 1] = from.at[WIDTH - 1];
    }
  };
  if (ADDS_RESIDUAL) {  // L2 adds, so nothing waits for a load. One addend each keeps it deterministic.
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) {
      const float first = product(i, 0), second = product(i, 1);
      float* const to = reinterpret_cast<float*>(out + offset(i) * stride);
      if (IS_PLAIN) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
      if (!IS_PLAIN && is_own(i)) atomicAdd(to, first);
      if (!IS_PLAIN && is_own(i) && own_n + 1 < n) atomicAdd(to + 1, second);
    }
    return;
  }
#pragma unroll
  for (int first = 0; first < TOKENS / 4; first += AT_ONCE) {
    Outputs runs[AT_ONCE] = {};
    auto place = [&](int i) -> Outputs& { return *reinterpret_cast<Outputs*>(out + offset(i) * stride); };
#pragma unroll
    for (int i = first; i < first + AT_ONCE && READS_RESIDUAL; i++) move(i, runs[i - first], place(i));
#pragma unroll
    for (int i = first; i < first + AT_ONCE; i++) {
      const float pair[] = {product(i, 0), product(i, 1)};
      Outputs& run = runs[i - first];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) store(run.at + j, epilogue(pair[j], GATED ? pair[1] : widen(run.at[j])));
      move(i, place(i), run);
    }
  }
}

__device__ void prefetch_residuals(const Tile& tile, const Output* out, long long stride, int tokens, int n) {
  constexpr int LINE = 128 / sizeof(Output), LINES = TILE_N / LINE;
  for (int line = threadIdx.x; line < min(TOKENS, tokens) * LINES; line += CONSUMERS) {
    prefetch(out + (tile.first_token + line / LINES) * stride + min(tile.first_n + line % LINES * LINE, n - 1));
  }
}
