// A thread block's share of a matmul with few rows, in which its warps split K. Weights are loaded before the input is
// ready, and the input goes straight to registers, so all that must wait for it is one trip through shared memory.
//
// A kind has Codec, K, WARPS, TILES (of 16 weight rows), OCTETS (of tokens) and NORMALIZES.

#include "fragments.cuh"

template <class Kind> struct SplitK {
  using Codec = typename Kind::Codec;
  using Piece = typename Codec::Piece;
  static constexpr int K = Kind::K, TILES = Kind::TILES, OCTETS = Kind::OCTETS, SLICES = (K + SLICE - 1) / SLICE;
  static constexpr int ROUNDS = (SLICES + Kind::WARPS - 1) / Kind::WARPS, SHARERS = (SLICES + ROUNDS - 1) / ROUNDS;
  static constexpr int LOADS = ROUNDS * TILES, HELD = smaller(LOADS, Codec::MOST_HELD);

  // Rows are padded to keep the stores in different banks.
  alignas(16) float sums[SHARERS][8 * OCTETS][16 * TILES + 4];
  alignas(16) float squares[8 * OCTETS][(SHARERS + 3) / 4 * 4];

  // Every thread calls it. `source.wait()` returns once the input may be asked for, and `source.read` gives, for each of
  // some tokens and columns, 16 elements from there on.
  template <class Source>
  __device__ void multiply(const char* weights, const float* norm, int n, int first_n, unsigned thread, Source& source) {
    const int warp = thread / 32, group = thread % 32 / 4, part = thread % 4;
    if (SHARERS < Kind::WARPS && warp >= SHARERS) return source.wait();
    auto column_of = [&](int round) { return min(round * SHARERS + warp, SLICES - 1) * SLICE + 16 * part; };
    auto fetch = [&](int load) {
      const int top = first_n + load % TILES * 16 + group;
      return Piece::template fetch<K>(weights, n, {min(top, n - 1), min(top + 8, n - 1)}, column_of(load / TILES));
    };
    auto fetch_norm = [&](int round) {
      return Kind::NORMALIZES ? *reinterpret_cast<const Sixteen<float>*>(norm + min(column_of(round), K - 16))
                              : Sixteen<float>{};
    };
    auto ready = [&](const Piece& piece, int load) {
      return Codec::template ready<Kind::NORMALIZES>(piece, fetch_norm(load / TILES));
    };
    Piece pieces[HELD];
    typename Codec::Ready held[HELD];
#pragma unroll
    for (int load = 0; load < HELD; load++) pieces[load] = fetch(load);
    Sixteen<float> factors = fetch_norm(0);
#pragma unroll
    for (int load = 0; load < HELD; load++) held[load] = ready(pieces[load], load);
    source.wait();

    constexpr int READS = ROUNDS * OCTETS, AT_ONCE = smaller(READS, Source::AT_ONCE);
    Sixteen<typename Source::Element> inputs[AT_ONCE];
    float products[TILES][OCTETS][4] = {}, own_squares[OCTETS] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const bool exists = (round + 1) * SHARERS * SLICE <= K || (round * SHARERS + warp) * SLICE + 16 * part < K;
      typename Codec::Operand operands[OCTETS];
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        const int read = round * OCTETS + octet;
        if (read % AT_ONCE == 0) {
          int tokens[AT_ONCE], columns[AT_ONCE];
#pragma unroll
          for (int i = 0; i < AT_ONCE; i++) {
            const int later = smaller(read + i, READS - 1);
            tokens[i] = later % OCTETS * 8 + group, columns[i] = min(column_of(later / OCTETS), K - 16);
          }
          source.read(tokens, columns, inputs);
        }
        if (!exists) inputs[read % AT_ONCE] = {};
        operands[octet] = Codec::template operand<Kind::NORMALIZES>(inputs[read % AT_ONCE], factors, own_squares[octet]);
      }
      if (round + 1 < ROUNDS) factors = fetch_norm(round + 1);
#pragma unroll
      for (int tile = 0, load = round * TILES; tile < TILES; tile++, load++) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          Codec::multiply(held[load % HELD], operands[octet], products[tile][octet]);
#pragma unroll
          for (int j = 0; j < 4 && round == ROUNDS - 1; j++) {
            sums[warp][8 * octet + 2 * part + j % 2][16 * tile + group + j / 2 * 8] = products[tile][octet][j];
          }
        }
        if (load + HELD < LOADS) held[load % HELD] = ready(fetch(load + HELD), load + HELD);
      }
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS && Kind::NORMALIZES; octet++) {
      squares[8 * octet + group][warp] = add_lanes<0b11>(own_squares[octet]);
    }
  }

  // After a barrier: four weight rows' products with one token. The norm's other factor is a scalar, so it comes last.
  __device__ float4 total(int token, int row, float epsilon) const {
    float4 four = {};
    float total_squares = 0;
#pragma unroll
    for (int warp = 0; warp < SHARERS; warp++) {
      four = four + *reinterpret_cast<const float4*>(&sums[warp][token][row]);
      if (Kind::NORMALIZES) total_squares += squares[token][warp];
    }
    return Kind::NORMALIZES ? four * rsqrtf(total_squares * (1.f / K) + epsilon) : four;
  }
};
