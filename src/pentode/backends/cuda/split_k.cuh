// A thread block's share of a matmul with few rows, in which its warps split K. Weights are loaded before the input is
// ready, and the input goes straight to registers, so all that must wait for it is one trip through shared memory, and
// another for a LayerNorm.
//
// A kind has Codec, K, WARPS, TILES (of 16 weight rows), OCTETS (of tokens), HAS_RMS_NORM and HAS_LAYER_NORM.
//
// A source's `wait()` returns once the input may be asked for, and `read` gives, for each of some tokens and columns,
// 16 elements from there on. `keep` is shown a LayerNorm's results.

#include "fragments.cuh"
#include "layer_norm.cuh"

struct Norm {
  const float *weight, *bias;
  float epsilon;
};

// The warps take the slices of K in rounds.
template <class Kind> struct Slicing {
  static constexpr int K = Kind::K, SLICES = (K + SLICE - 1) / SLICE;
  static constexpr int ROUNDS = (SLICES + Kind::WARPS - 1) / Kind::WARPS, SHARERS = (SLICES + ROUNDS - 1) / ROUNDS;

  const unsigned thread;
  const int warp = thread / 32, group = thread % 32 / 4, part = thread % 4;

  __device__ bool is_idle() const { return SHARERS < Kind::WARPS && warp >= SHARERS; }
  __device__ int slice(int round) const { return round * SHARERS + warp; }
  __device__ int column(int round) const { return min(slice(round), SLICES - 1) * SLICE + 16 * part; }
  __device__ int token(int octet) const { return 8 * octet + group; }

  __device__ bool exists(int round) const {
    return (round + 1) * SHARERS * SLICE <= K || slice(round) * SLICE + 16 * part < K;
  }

  __device__ Sixteen<float> load(const float* row, int round) const {
    return *reinterpret_cast<const Sixteen<float>*>(row + min(column(round), K - 16));
  }
};

// A lane's inputs, which it takes in the order of rounds and then of octets. Several are asked for at once.
template <class Kind, class Source> struct Reader {
  using Inputs = Sixteen<typename Source::Element>;
  static constexpr int OCTETS = Kind::OCTETS, READS = Slicing<Kind>::ROUNDS * OCTETS;
  static constexpr int AT_ONCE = smaller(READS, Source::AT_ONCE);

  const Slicing<Kind>& at;
  const Source& source;
  Inputs held[AT_ONCE];

  __device__ Reader(const Slicing<Kind>& at, const Source& source) : at(at), source(source) {}

  __device__ const Inputs& take(int round, int octet, bool is_second_pass = false) {
    const int read = round * OCTETS + octet;
    if (read % AT_ONCE == 0 && !(is_second_pass && READS == AT_ONCE)) {
      int tokens[AT_ONCE], columns[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int later = smaller(read + i, READS - 1);
        tokens[i] = at.token(later % OCTETS), columns[i] = min(at.column(later / OCTETS), Kind::K - 16);
      }
      source.read(tokens, columns, held);
    }
    if (!at.exists(round)) held[read % AT_ONCE] = {};
    return held[read % AT_ONCE];
  }
};

template <class Kind> struct SplitK {
  using Codec = typename Kind::Codec;
  using Piece = typename Codec::Piece;
  static constexpr int K = Kind::K, TILES = Kind::TILES, OCTETS = Kind::OCTETS;
  static constexpr int ROUNDS = Slicing<Kind>::ROUNDS, SHARERS = Slicing<Kind>::SHARERS;
  static constexpr int LOADS = ROUNDS * TILES, HELD = smaller(LOADS, Codec::MOST_HELD);
  static constexpr bool HAS_RMS_NORM = Kind::HAS_RMS_NORM, HAS_LAYER_NORM = Kind::HAS_LAYER_NORM;

  // Rows are padded to keep the stores in different banks.
  alignas(16) float sums[SHARERS][8 * OCTETS][16 * TILES + 4];
  union {
    alignas(16) float squares[8 * OCTETS][(SHARERS + 3) / 4 * 4];
    Moments<HAS_LAYER_NORM ? K : SLICE, SLICE, 8 * OCTETS> moments;
  };

  // A LayerNorm's first pass, over the rows of the lane's tokens.
  template <class Source>
  __device__ void measure(Reader<Kind, Source>& reader, float epsilon, Statistics (&statistics)[OCTETS]) {
    const Slicing<Kind>& at = reader.at;
#pragma unroll
    for (int read = 0; read < ROUNDS * OCTETS; read++) {
      const int round = read / OCTETS, octet = read % OCTETS;
      moments.template add<16>(at.token(octet), at.slice(round), reader.take(round, octet), at.exists(round));
    }
    moments.template await<32 * SHARERS>();
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) statistics[octet] = moments.of(at.token(octet), epsilon);
  }

  // Every thread calls it.
  template <class Source>
  __device__ void multiply(const char* weights, const Norm& norm, int n, int first_n, unsigned thread, Source& source) {
    const Slicing<Kind> at{thread};
    if (at.is_idle()) return source.wait();
    auto fetch = [&](int load) {
      const int top = first_n + load % TILES * 16 + at.group;
      return Piece::template fetch<K>(weights, n, {min(top, n - 1), min(top + 8, n - 1)}, at.column(load / TILES));
    };
    auto factors_of = [&](int round) {
      return HAS_RMS_NORM || HAS_LAYER_NORM ? at.load(norm.weight, round) : Sixteen<float>{};
    };
    auto offsets_of = [&](int round) { return HAS_LAYER_NORM ? at.load(norm.bias, round) : Sixteen<float>{}; };
    auto ready = [&](const Piece& piece, int load) {
      return Codec::template ready<HAS_RMS_NORM>(piece, factors_of(load / TILES));
    };
    Piece pieces[HELD];
    typename Codec::Ready held[HELD];
#pragma unroll
    for (int load = 0; load < HELD; load++) pieces[load] = fetch(load);
    Sixteen<float> factors = factors_of(0), offsets = offsets_of(0);
    auto decode = [&] {
#pragma unroll
      for (int load = 0; load < HELD; load++) held[load] = ready(pieces[load], load);
    };
    // Decoded, so many weights would not fit the registers beside the inputs and a LayerNorm's vectors.
    constexpr bool DECODES_LATE = HAS_LAYER_NORM && Kind::WARPS > 8 && HELD + Reader<Kind, Source>::AT_ONCE > 3;
    if (!DECODES_LATE) decode();
    source.wait();

    Reader<Kind, Source> reader(at, source);
    Statistics statistics[OCTETS];
    if (HAS_LAYER_NORM) measure(reader, norm.epsilon, statistics);

    float products[TILES][OCTETS][4] = {}, own_squares[OCTETS] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      typename Codec::Operand operands[OCTETS];
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        const auto& inputs = reader.take(round, octet, HAS_LAYER_NORM);
        if constexpr (HAS_LAYER_NORM) {
          Sixteen<float> normed = {};
          if (at.exists(round)) {
#pragma unroll
            for (int i = 0; i < 16; i++) {
              normed.halves[i / 8].at[i % 8] = statistics[octet].normed(inputs[i], factors[i], offsets[i]);
            }
            source.keep(at.token(octet), at.column(round), normed);
          }
          operands[octet] = Codec::template operand<false>(normed, factors, own_squares[octet]);
        } else {
          operands[octet] = Codec::template operand<HAS_RMS_NORM>(inputs, factors, own_squares[octet]);
        }
      }
      if (DECODES_LATE && round == 0) decode();
      if (round + 1 < ROUNDS) factors = factors_of(round + 1), offsets = offsets_of(round + 1);
#pragma unroll
      for (int tile = 0, load = round * TILES; tile < TILES; tile++, load++) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          Codec::multiply(held[load % HELD], operands[octet], products[tile][octet]);
#pragma unroll
          for (int j = 0; j < 4 && round == ROUNDS - 1; j++) {
            sums[at.warp][8 * octet + 2 * at.part + j % 2][16 * tile + at.group + j / 2 * 8] = products[tile][octet][j];
          }
        }
        if (load + HELD < LOADS) held[load % HELD] = ready(fetch(load + HELD), load + HELD);
      }
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS && HAS_RMS_NORM; octet++) {
      squares[at.token(octet)][at.warp] = add_lanes<0b11>(own_squares[octet]);
    }
  }

  // After a barrier: four weight rows' products with one token. An RMSNorm's other factor is a scalar, so it comes last.
  __device__ float4 total(int token, int row, float epsilon) const {
    float4 four = {};
    float total_squares = 0;
#pragma unroll
    for (int warp = 0; warp < SHARERS; warp++) {
      four = four + *reinterpret_cast<const float4*>(&sums[warp][token][row]);
      if (HAS_RMS_NORM) total_squares += squares[token][warp];
    }
    return HAS_RMS_NORM ? four * rsqrtf(total_squares * (1.f / K) + epsilon) : four;
  }
};
