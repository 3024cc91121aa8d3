// Packed weights times a few rows of 16-bit activations, as fast as memory brings the weights.
//
// A dot product may take its terms in any order. So each lane loads whole blocks straight into its registers, and
// feeds them to the tensor cores in the order that is cheapest to decode, beside the same block of the activations.
// A thread block makes TILES tiles of 16 features, which share its activations. Its warps share out the depth.
//
// Compiled with the header's definitions, and TOKENS (a multiple of 8), TILES and WARPS.

#include "halves.cuh"

constexpr int FEATURES = 16 * TILES, EIGHTS = TOKENS / 8;
constexpr int ROUND = 4 * WARPS;  // blocks that the warps take at once

union Shared {
  uint4 inputs[WARPS][TOKENS][16];  // four blocks
  float sums[WARPS][TOKENS][FEATURES + 4];
};

extern __shared__ Shared shared_memory[];

struct Place {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  const int first_feature = FEATURES * blockIdx.x;
};

// The instruction takes whole pieces of 16 bytes.
template <class T> __device__ void prefetch_run(const T* items, unsigned count) {
#if __CUDA_ARCH__ >= 900
  const size_t start = reinterpret_cast<size_t>(items) / 16 * 16;
  const unsigned bytes = count * sizeof(T) / 16 * 16;
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

__device__ uint4 load_once(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
  return x;
}

// A lane's block of a tile's rows `group` and `group + 8`.
struct Held {
  uint4 codes[2][PIECES];
  Header headers[2];

  // Of the block's `eight`th eight values, pair i is values i and i + 4.
  __device__ Pair pair(int half, int eight, int i) const {
    const unsigned* words = &codes[half][0].x + eight * PIECES;
    if (BITS == 8) return decode_pair<0, 0>(__byte_perm(*words, words[PIECES - 1], 0x400 + 0x101 * i));
    if (BITS == 4) return i % 2 ? decode_pair<4, 4>(*words >> i / 2 * 8) : decode_pair<0, 0>(*words >> i / 2 * 8);
    const int start = (2 * eight + i % 2) * HIGH_BITS;
    const unsigned highs = above_nibble(headers[half].highs.at[start / 8], start % 8);
    return decode_pair<0, 0>(merge_nibbles(*words >> i % 2 * 4, highs) >> i / 2 * 8);
  }

  __device__ void decode(int half, int eight, Pair (&pairs)[4]) const {
    const Mapping mapping = Mapping::of(headers);
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = mapping.apply(pair(half, eight, i), half, eight);
  }
};

// This thread block's rows. Those past the matrix repeat its last.
struct Weights {
  Planes planes;
  int blocks, rows;

  // The headers and each row's start, into L2, which is safe even while the kernel before is writing them.
  __device__ void prefetch_start() const {
    const int height = min(FEATURES, rows);
    if (threadIdx.x < height) prefetch_run(planes.lows + threadIdx.x * blocks * PIECES, min(32, blocks * PIECES));
    if (threadIdx.x == 32 * WARPS - 1) {
      prefetch_run(planes.floats, height * blocks / SUPERBLOCK);
      if (FACTORS) prefetch_run(planes.factors, height * blocks);
      if (HIGH_BITS) prefetch_run(planes.highs, height * blocks);
    }
  }

  __device__ Held fetch(int tile, int block) const {
    Held held = {};
#pragma unroll
    for (int half = 0; half < 2 && block < blocks; half++) {
      const unsigned index = min(16 * tile + 8 * half + Place().group, rows - 1) * blocks + block;
      for (int i = 0; i < PIECES; i++) held.codes[half][i] = load_once(planes.lows + index * PIECES + i);
      held.headers[half] = planes.header(index);
    }
    return held;
  }
};

// Each warp copies its own four blocks of every token to shared memory, a round ahead of their use.
struct Inputs {
  const Input* x;
  long long stride;
  int blocks, tokens;

  // Swizzled, so that neither writing nor reading has a bank conflict.
  static __device__ uint4* place_of(int token, int piece) {
    return &shared_memory->inputs[Place().warp][token][piece ^ piece / 8 ^ token % 2 * 2];
  }

  // Past the last block it writes zeros. Tokens past the last are left as they are: their sums are never stored.
  __device__ void fetch(int first_block) const {
    const int piece = threadIdx.x % 16, wanted = 4 * first_block + piece, bytes = wanted < 4 * blocks ? 16 : 0;
#pragma unroll
    for (int pair = 0; pair < TOKENS; pair += 2) {
      const int token = pair + threadIdx.x / 16 % 2;
      if (token >= tokens || first_block >= blocks) continue;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(place_of(token, piece))),
                   "l"(x + token * stride + (bytes ? 8 * wanted : 0)), "r"(bytes) : "memory");
    }
  }

  // The lane's block of each eighth token, paired as the weights are.
  static __device__ void take(uint4 (&taken)[EIGHTS][4]) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
      const uint4 x = *place_of(i / 4 * 8 + Place().group, 4 * Place().part + i % 4);
      taken[i / 4][i % 4] = {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                             __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
    }
    __syncwarp();
  }
};

__device__ void multiply(const Pair* top, const Pair* bottom, unsigned first, unsigned second, float (&sums)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." INPUT_PTX "." INPUT_PTX ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(top[0].bits), "r"(bottom[0].bits), "r"(top[1].bits), "r"(bottom[1].bits), "r"(first), "r"(second));
}

// The warps' sums are added in a fixed order.
__device__ void finish(const float (&sums)[TILES][EIGHTS][4], Output* out, long long out_stride, int tokens,
                       int features) {
  const Place at;
  auto& partials = shared_memory->sums;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILES * EIGHTS * 4; i++) {
    const int tile = i / 4 / EIGHTS, eight = i / 4 % EIGHTS, j = i % 4;
    partials[at.warp][8 * eight + 2 * at.part + j % 2][16 * tile + j / 2 * 8 + at.group] = sums[tile][eight][j];
  }
  __syncthreads();
  for (int index = threadIdx.x; index < tokens * FEATURES / 4; index += 32 * WARPS) {
    const int token = index / (FEATURES / 4), column = index % (FEATURES / 4) * 4;
    float4 total = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total = total + *reinterpret_cast<float4*>(&partials[warp][token][column]);
    finish_run(total, out + token * out_stride, at.first_feature + column, features);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
stream_product(const Input* x, long long x_stride, const char* all_weights, int blocks, int tokens, int features,
               Output* out, long long out_stride) {
  const Place at;
  const Weights weights{{all_weights, features, blocks, at.first_feature}, blocks, features - at.first_feature};
  const Inputs source{x, x_stride, blocks, tokens};
  weights.prefetch_start();
  await_previous();
  release_next();

  source.fetch(4 * at.warp);
  Held coming[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) coming[tile] = weights.fetch(tile, 4 * at.warp + at.part);
  float sums[TILES][EIGHTS][4] = {};
#pragma unroll 1
  for (int first = 4 * at.warp; first < blocks; first += ROUND) {
    uint4 inputs[EIGHTS][4];
    source.take(inputs);
    source.fetch(first + ROUND);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const Held held = coming[tile];
      coming[tile] = weights.fetch(tile, first + ROUND + at.part);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        Pair top[4], bottom[4];
        held.decode(0, i, top), held.decode(1, i, bottom);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
          multiply(top, bottom, inputs[eight][i].x, inputs[eight][i].y, sums[tile][eight]);
          multiply(top + 2, bottom + 2, inputs[eight][i].z, inputs[eight][i].w, sums[tile][eight]);
        }
      }
    }
  }
  finish(sums, out, out_stride, tokens, features);
}
