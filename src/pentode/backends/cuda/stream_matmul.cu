// Packed weights times a few rows of 16-bit activations, as fast as memory brings the weights.
//
// A dot product may take its terms in any order. So each lane takes whole blocks, and feeds them to the tensor cores in
// the order that is cheapest to decode, beside the same block of the activations. A thread block makes TILES tiles of
// 16 weight rows, which share its activations. Its warps share out K, in rounds.
//
// A warp copies its own weights to a ring in shared memory, SLOTS tiles early. Loads into registers would share a
// scoreboard, and a wait for the first of them would be a wait for all.
//
// Compiled with the header's definitions, and TOKENS (a multiple of 8), TILES, WARPS and SLOTS.

#include "halves.cuh"

constexpr int TILE_N = 16 * TILES, EIGHTS = TOKENS / 8, THREADS = 32 * WARPS;
constexpr int SPAN = 4, ROUND = SPAN * WARPS;  // blocks of a row, for a warp and for all
constexpr int ROUNDS = (BLOCKS + ROUND - 1) / ROUND, AHEAD = (SLOTS + TILES - 1) / TILES;

__device__ void await_oldest_slot() { asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory"); }

// A plane of small numbers, COUNT to a row. It is copied whole: a few bytes cost the memory as much as a line does.
// A row keeps its place within 16 bytes, and takes an odd number of such pieces, so that the rows' banks differ.
template <class T, int COUNT> struct Table {
  static constexpr unsigned WIDTH = ((COUNT + SPAN - 1) / SPAN * SPAN * sizeof(T) + 29) / 16 | 1;
  static constexpr int STRIDE = 16 * WIDTH / sizeof(T);

  uint4 pieces[TILE_N * WIDTH];

  __device__ void fetch(const T* first, int rows) {
#pragma unroll
    for (unsigned lap = 0; lap < TILE_N * WIDTH; lap += THREADS) {
      const unsigned index = lap + threadIdx.x, row = index / WIDTH;
      const size_t start = size_t(first + row * COUNT);
      const int offset = index % WIDTH * 16 - start % 16, count = min(max(int(COUNT * sizeof(T)) - offset, 0), 16);
      if (row < min(rows, TILE_N)) copy(pieces + index, reinterpret_cast<const char*>(start) + offset, count);
    }
  }

  // Every eighth row from it is then a multiple of STRIDE away.
  __device__ const T* row(const T* first, unsigned row) const {
    return reinterpret_cast<const T*>(pieces + row * WIDTH) + size_t(first + row * COUNT) % 16 / sizeof(T);
  }
};

// A warp's span of one tile. The pieces are swizzled, so that neither writing nor reading has a bank conflict.
struct Slot {
  static constexpr int WIDTH = SPAN * PIECES;

  uint4 words[16 * WIDTH + 16 * HIGH_BITS];

  __device__ uint4* low(unsigned row, unsigned piece) { return words + row * WIDTH + (piece ^ row % PIECES); }
  __device__ Highs* high(int half) { return (Highs*)(words + 16 * WIDTH) + 32 * half + threadIdx.x % 32; }
};

struct Operands {
  Slot slots[WARPS][SLOTS];
  uint4 inputs[WARPS][AHEAD][TOKENS][16];
  Table<Floats, BLOCKS / SUPERBLOCK> floats;
  Table<Factors, FACTORS ? BLOCKS : 0> factors;
};

union Shared {
  Operands operands;
  float sums[WARPS][TOKENS][TILE_N + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ Shared shared_memory[];

struct Place {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, part = lane % 4;
  const unsigned first_n = TILE_N * blockIdx.x, first_block = SPAN * warp;
};

// Of a block in the first round, whether the one in its place in another round exists.
__device__ bool exists(unsigned block, int round) {
  return (round + 1) * ROUND <= BLOCKS || round * ROUND + block < BLOCKS;
}

// A lane's block of a tile's two rows.
struct Held {
  uint4 codes[2][PIECES];
  Header headers[2];

  // Of the block's `eight`th eight values, pair i is values i and i + 4.
  __device__ Pair pair(int half, int eight, int i) const {
    const Mapping mapping = Mapping::of(headers);
    const unsigned* words = &codes[half][0].x + eight * PIECES;
    if (BITS == 8) return mapping.decode<0, 0>(__byte_perm(*words, words[PIECES - 1], 0x400 + 0x101 * i), half, eight);
    if (BITS == 4 && i % 2) return mapping.decode<4, 4>(*words >> i / 2 * 8, half, eight);
    if (BITS == 4) return mapping.decode<0, 0>(*words >> i / 2 * 8, half, eight);
    const int start = (2 * eight + i % 2) * HIGH_BITS;
    const unsigned highs = above_nibble(headers[half].highs.at[start / 8], start % 8);
    return mapping.decode<0, 0>(merge_nibbles(*words >> i % 2 * 4, highs) >> i / 2 * 8, half, eight);
  }
};

// What a lane copies lies at constant distances from its first piece, so the addresses cost nothing.
struct Weights {
  static_assert(ROUND % SUPERBLOCK == 0 || ROUNDS == 1);

  const Place at;
  const int rows;  // from the thread block's first to the matrix's end. The sums of any past that are never stored.
  const Planes planes;

  __device__ Weights(const char* weights, int n)
      : rows(n - at.first_n), planes(weights, n, at.first_n) {}

  __device__ Slot& slot(int round, int tile) const {
    return shared_memory->operands.slots[at.warp][unsigned(round * TILES + tile) % SLOTS];
  }

  __device__ void fetch_tables() const {
    shared_memory->operands.floats.fetch(planes.floats, rows);
    if (FACTORS) shared_memory->operands.factors.fetch(planes.factors, rows);
  }

  // The tile may be one of a later round.
  __device__ void fetch(int round, int tile) const {
    round += tile / TILES, tile %= TILES;
    const unsigned row = at.lane / Slot::WIDTH, piece = at.lane % Slot::WIDTH;
    const uint4* lows = planes.lows + (row * BLOCKS + at.first_block) * PIECES + piece;
    const Highs* highs = planes.highs + at.group * BLOCKS + at.first_block + at.part;
    auto distance = [&](int down) { return (16 * tile + down) * BLOCKS + round * ROUND; };
#pragma unroll
    for (int down = 0; down < 16; down += 32 / Slot::WIDTH) {
      if (16 * tile + down + row >= rows || !exists(at.first_block + piece / PIECES, round)) continue;
      copy(slot(round, tile).low(down + row, piece), lows + distance(down) * PIECES, 16);
    }
#pragma unroll
    for (int half = 0; half < 2 && HIGH_BITS; half++) {
      if (16 * tile + 8 * half + at.group >= rows || !exists(at.first_block + at.part, round)) continue;
      copy(slot(round, tile).high(half), highs + distance(8 * half), sizeof(Highs));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Of a block that does not exist, the codes are stale and the scale is zero.
  __device__ Held take(int round, int tile) const {
    const auto &floats = shared_memory->operands.floats;
    const auto &factors = shared_memory->operands.factors;
    const unsigned first = at.first_block + at.part, along = round * ROUND;
    Held held = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int down = 16 * tile + 8 * half;
      Header& header = held.headers[half];
      const Floats* own = floats.row(planes.floats, at.group) + first / SUPERBLOCK;
      header.floats = own[down * floats.STRIDE + along / SUPERBLOCK];
      if (FACTORS) header.factors = factors.row(planes.factors, at.group)[first + down * factors.STRIDE + along];
      if (HIGH_BITS) header.highs = *slot(round, tile).high(half);
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        held.codes[half][i] = *slot(round, tile).low(8 * half + at.group, at.part * PIECES + i);
      }
    }
    return held;
  }
};

// Each warp copies its own span of every token. Tokens past the last are left out: their sums are never stored.
struct Inputs {
  const Input* x;
  long long stride;
  int tokens;

  static __device__ uint4* place_of(int round, unsigned token, unsigned piece) {
    return &shared_memory->operands.inputs[Place().warp][round % AHEAD][token][piece ^ piece / 8 ^ token % 2 * 2];
  }

  __device__ void fetch(int round) const {
    const unsigned piece = threadIdx.x % 16, wanted = 4 * Place().first_block + piece, odd = threadIdx.x / 16 % 2;
    const Input* first = x + odd * stride + 8 * wanted;
#pragma unroll
    for (int pair = 0; pair < TOKENS && round < ROUNDS; pair += 2) {
      if (pair + odd >= tokens) continue;
      const Input* from = first + pair * stride + 32 * ROUND * round;
      copy(place_of(round, pair + odd, piece), from, 16 * exists(wanted / 4, round));
    }
  }

  // The lane's block of each eighth token, paired as the weights are.
  static __device__ void take(int round, uint4 (&taken)[EIGHTS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
      const uint4 x = *place_of(round, i / 4 * 8 + Place().group, 4 * Place().part + i % 4);
      taken[i / 4][i % 4] = {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                             __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
    }
  }
};

__device__ void multiply(const Held& held, const uint4 (&inputs)[EIGHTS][4], float (&sums)[EIGHTS][4]) {
#pragma unroll
  for (int i = 0; i < 8; i++) {
    auto weights = [&](int half, int pair) { return held.pair(half, i / 2, i % 2 * 2 + pair).bits; };
    const Fragment fragment = {weights(0, 0), weights(1, 0), weights(0, 1), weights(1, 1)};
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) multiply(fragment, &inputs[eight][i / 2].x + i % 2 * 2, sums[eight]);
  }
}

// The warps' sums are added in a fixed order.
__device__ void finish(const float (&sums)[TILES][EIGHTS][4], const float* bias, Output* out, long long out_stride,
                       int tokens, int n) {
  const Place at;
  auto& partials = shared_memory->sums;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILES * EIGHTS * 4; i++) {
    const int tile = i / 4 / EIGHTS, eight = i / 4 % EIGHTS, j = i % 4;
    partials[at.warp][8 * eight + 2 * at.part + j % 2][16 * tile + j / 2 * 8 + at.group] = sums[tile][eight][j];
  }
  __syncthreads();
  for (int index = threadIdx.x; index < tokens * TILE_N / 4; index += THREADS) {
    const int token = index / (TILE_N / 4), column = index % (TILE_N / 4) * 4;
    float4 total = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total = total + *reinterpret_cast<float4*>(&partials[warp][token][column]);
    Outlet(out + token * out_stride, bias, at.first_n + column, n).finish(total * SHORTFALL);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
stream_matmul(const Input* x, long long x_stride, const char* all_weights, const float* bias, int tokens, int n,
              Output* out, long long out_stride) {
  __builtin_assume(threadIdx.x < THREADS);
  const Weights weights(all_weights, n);
  const Inputs source{x, x_stride, tokens};
  await_previous();
  release_next();

  if (HAS_BIAS && threadIdx.x < min(TILE_N, weights.rows)) prefetch(bias + Place().first_n + threadIdx.x);
  weights.fetch_tables();
#pragma unroll
  for (int tile = 0; tile < SLOTS; tile++) {
    if (tile % TILES == 0) source.fetch(tile / TILES);
    weights.fetch(0, tile);
  }
  await_oldest_slot();
  __syncthreads();  // for the tables

  float sums[TILES][EIGHTS][4] = {};
#pragma unroll(ROUNDS * TILES * EIGHTS <= 40 ? ROUNDS : 1)
  for (int round = 0; round < ROUNDS; round++) {
    if (!exists(Place().first_block, round)) break;
    uint4 inputs[EIGHTS][4];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      await_oldest_slot();
      __syncwarp();
      const Held held = weights.take(round, tile);
      if (tile == 0) source.take(round, inputs);
      __syncwarp();
      if (tile == 0) source.fetch(round + AHEAD);
      weights.fetch(round, tile + SLOTS);
      // Without some branch here, the assembler would put off the arithmetic until after all the waits.
      if (16 * tile >= weights.rows) continue;
      multiply(held, inputs, sums[tile]);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // zeros may still be on their way
  finish(sums, bias, out, out_stride, tokens, n);
}
