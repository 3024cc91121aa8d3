// Packed weights times 16-bit activations, on Hopper's warpgroup instructions.
//
// The instruction takes one operand from registers, so the weights are that one: each warpgroup decodes 64 weight rows
// straight into it, while the tensor cores work on the 64 columns before. TMA brings the codes and the
// activations to a ring of stages. The thread blocks of a cluster share out K, and add up in a fixed order.
//
// Compiled with the header's definitions, and GROUPS (of four warps), TOKENS, STAGES, RESIDENT (thread blocks on a
// SM) and MULTIPLY (the instruction for this many tokens).

#include "halves.cuh"

constexpr int TILE_K = 128;  // columns in a stage
constexpr int TILE_N = 64 * GROUPS, THREADS = 128 * GROUPS, ROW_BYTES = TILE_K * LOW_BITS / 8;

struct alignas(64) TensorMap { char opaque[128]; };

// TMA swizzles each row's 16-byte pieces, so that eight rows' pieces lie in different banks.
struct alignas(1024) Stage {
  Input x[TILE_K / 64][TOKENS][64];
  char codes[TILE_N][ROW_BYTES];
};

struct Shared {
  union {
    Stage stages[STAGES];
    float sums[TOKENS][TILE_N + 4];
  };
  unsigned long long arrived[STAGES];  // a barrier for each stage
  unsigned leavers[STAGES];
};

extern __shared__ __align__(1024) Shared shared_memory[];

// Of a block's values, the instruction wants this lane to hold 8j + 2 * part and the next, for each j.
__device__ void decode(const uint4 (&block)[PIECES], Highs highs, Mapping mapping, int half, Pair (&values)[4]) {
  const unsigned* words = &block[0].x;
  const unsigned part = threadIdx.x % 4, own_bytes = 0x101 * part + 0x400;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    if (BITS == 8) {
      const unsigned bytes = permute(words[j * PIECES], words[j * PIECES + PIECES - 1], 0x202 * part + 0x100);
      values[j] = mapping.decode<0, 0>(bytes, half, j);
    } else if (BITS == 4) {
      values[j] = mapping.decode<0, 4>(permute(words[j], words[j], own_bytes), half, j);
    } else {
      const unsigned high = highs.at[2 * j * HIGH_BITS / 8], fields = permute(high, high >> HIGH_BITS, own_bytes);
      const unsigned nibbles = permute(words[j], words[j] >> 4, own_bytes);
      values[j] = mapping.decode<0, 0>(merge_nibbles(nibbles, above_nibble(fields, 2 * j * HIGH_BITS % 8)), half, j);
    }
  }
}

struct Place {
  const int part = threadIdx.x % 4, row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // it also has row + 8
  const int first_n = TILE_N * blockIdx.x;
};

// TMA is slow to make up rows past the end, so the last tile overlaps the one before. A lone tile's box
// has only the rows that exist: the sums of the others are never stored.
__device__ int first_token_of(int tokens) { return min(TOKENS * (int)blockIdx.y, max(tokens - TOKENS, 0)); }

// The stages for this thread block's share of K. Whichever warp leaves a stage last has it filled again.
struct Ring {
  const TensorMap &x, &codes;
  const int first_token, height;
  const int first, count;  // in steps of TILE_K

  __device__ void start() const {
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < STAGES; slot++) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(slot)));
        shared_memory->leavers[slot] = 0;
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      for (int step = 0; step < min(count, STAGES); step++) fetch_codes(step);
    }
    await_previous();
    if (threadIdx.x == 0) {
      for (int step = 0; step < min(count, STAGES); step++) fetch_inputs(step);
    }
    __syncthreads();
  }

  __device__ const Stage& enter(int step) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier(step)), "r"(unsigned(step) / STAGES % 2) : "memory");
    return stage(step);
  }

  __device__ void leave(int step) const {
    constexpr unsigned OTHERS = THREADS / 32 - 1;
    if (step + STAGES < count && threadIdx.x % 32 == 0 &&
        atomicInc(&shared_memory->leavers[unsigned(step) % STAGES], OTHERS) == OTHERS) {
      fetch_codes(step + STAGES);
      fetch_inputs(step + STAGES);
    }
    __syncwarp();
  }

  static __device__ Stage& stage(unsigned step) { return shared_memory->stages[step % STAGES]; }
  static __device__ unsigned barrier(unsigned step) { return address_of(&shared_memory->arrived[step % STAGES]); }

  __device__ void fetch_codes(int step) const {
    const unsigned bytes = height * TILE_K * sizeof(Input) + sizeof(Stage::codes);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(step)), "r"(bytes) : "memory");
    copy(stage(step).codes, codes, (first + step) * ROW_BYTES, Place().first_n, step);
  }

  __device__ void fetch_inputs(int step) const {
#pragma unroll
    for (int i = 0; i < TILE_K / 64; i++) {
      copy(stage(step).x[i], x, 2 * ((first + step) * TILE_K + 64 * i), first_token, step);
    }
  }

  // Past the edges it brings zeros.
  static __device__ void copy(void* to, const TensorMap& from, int byte, int row, int step) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(address_of(to)), "l"(&from), "r"(byte), "r"(row), "r"(barrier(step)) : "memory");
  }
};

// Rows of headers are not aligned as TMA needs. Each part reads every fourth of its two rows, a step early.
struct Headers {
  const Planes planes;
  unsigned rows[2];  // their first blocks
  Header coming[2];

  __device__ Headers(const char* weights, int n, const Ring& ring)
      : planes(weights, n, Place().first_n) {
    const Place at;
    const int start = ring.first * (TILE_K / 32), end = min(start + ring.count * (TILE_K / 32), BLOCKS);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      rows[half] = min(at.row + 8 * half, n - 1 - at.first_n) * BLOCKS;
      prefetch_run(planes.floats, (rows[half] + start) / SUPERBLOCK, (rows[half] + end) / SUPERBLOCK);
      if (FACTORS) prefetch_run(planes.factors, rows[half] + start, rows[half] + end);
      if (HIGH_BITS) prefetch_run(planes.highs, rows[half] + start, rows[half] + end);
    }
    fetch(ring.first);
  }

  template <class T> static __device__ void prefetch_run(const T* plane, unsigned start, unsigned end) {
    constexpr int SECTOR = 32 / sizeof(T);
#pragma unroll 1
    for (unsigned index = start + SECTOR * Place().part; index < end; index += 4 * SECTOR) prefetch(plane + index);
  }

  __device__ void fetch(int step) {
    const int block = step * (TILE_K / 32) + Place().part;
    for (int half = 0; half < 2; half++) coming[half] = block < BLOCKS ? planes.header(rows[half] + block) : Header{};
  }
};

// The copy that another part of the same rows has.
template <class T> __device__ T from_part(T own, int part) {
  auto* words = reinterpret_cast<unsigned*>(&own);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; i++) words[i] = __shfl_sync(ALL_LANES, words[i], part, 4);
  return own;
}

// sums += the two rows' values of two blocks, times 64 columns of x. It returns once the call before has finished.
__device__ void multiply(const Pair (&values)[2][2][4], const void* x, float (&sums)[TOKENS / 2]) {
  // Where x lies, in units of 16 bytes: eight rows take 64, and are swizzled over 128 bytes.
  const unsigned long long layout = address_of(x) / 16 | 1ull << 16 | 64ull << 32 | 1ull << 62;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const Pair *top = values[i / 2][0] + i % 2 * 2, *bottom = values[i / 2][1] + i % 2 * 2;
    MULTIPLY(top[0].bits, bottom[0].bits, top[1].bits, bottom[1].bits, layout + 2 * i);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ void meet_cluster() {
  if (gridDim.z == 1) return __syncthreads();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ float4 cluster_total(const float* own) {
  if (gridDim.z == 1) return *reinterpret_cast<const float4*>(own);
  float4 total = {};
  for (int rank = 0; rank < gridDim.z; rank++) {
    float4 x;
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [at]; }"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(address_of(own)), "r"(rank));
    total = total + x;
  }
  return total;
}

// A lane's sums lie across tokens, so they pass through shared memory to be stored along weight rows.
__device__ void finish(const float (&sums)[TOKENS / 2], Output* out, long long out_stride, int tokens, int n) {
  const Place at;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    shared_memory->sums[i / 4 * 8 + 2 * at.part + i % 2][at.row + i / 2 % 2 * 8] = sums[i];
  }
  meet_cluster();
  constexpr int ACROSS = TILE_N / 4, DOWN = THREADS / ACROSS, AT_ONCE = READS_RESIDUAL ? 8 : 4;
  const int column = threadIdx.x % ACROSS * 4, first_token = first_token_of(tokens);
  const int top = TOKENS * blockIdx.y - first_token, height = min(TOKENS, tokens);
  const int apart = DOWN * gridDim.z;
#pragma unroll 1
  for (int first = top + DOWN * blockIdx.z + threadIdx.x / ACROSS; first < height; first += AT_ONCE * apart) {
    Outlet outlets[AT_ONCE];
#pragma unroll
    for (int i = 0, token = first; i < AT_ONCE; i++, token += apart) {
      if (token < height) outlets[i] = {out + (first_token + token) * out_stride, at.first_n + column, n};
    }
#pragma unroll
    for (int i = 0, token = first; i < AT_ONCE; i++, token += apart) {
      if (token < height) outlets[i].finish(cluster_total(&shared_memory->sums[token][column]));
    }
  }
  if (gridDim.z > 1) meet_cluster();  // its shared memory must outlast the others' reads
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
warpgroup_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes, const char* weights,
                  int tokens, int n, Output* out, long long out_stride) {
  const Place at;
  const int steps = (BLOCKS + TILE_K / 32 - 1) / (TILE_K / 32), first = steps * blockIdx.z / gridDim.z;
  const int count = steps * (blockIdx.z + 1) / gridDim.z - first;
  const Ring ring{x, codes, first_token_of(tokens), min(TOKENS, tokens), first, count};
  release_next();
  Headers headers(weights, n, ring);
  ring.start();

  const int swizzle = at.row * ROW_BYTES / 128 % (ROW_BYTES / 16);
  float sums[TOKENS / 2] = {};
  int step = 0;
#pragma unroll 1
  do {  // with a way around the loop, the assembler would wait for each instruction by itself
    const Mapping own_mapping = Mapping::of(headers.coming);
    Highs highs[TILE_K / 32][2] = {};
#pragma unroll
    for (int i = 0; i < TILE_K / 16 && HIGH_BITS; i++) {
      highs[i / 2][i % 2] = from_part(headers.coming[i % 2].highs, i / 2);
    }
    headers.fetch(first + step + 1);
    const Stage& stage = ring.enter(step);
#pragma unroll
    for (int slice = 0; slice < TILE_K / 64; slice++) {
      Pair values[2][2][4];
#pragma unroll
      for (int block = 2 * slice; block < 2 * slice + 2; block++) {
        const Mapping mapping = from_part(own_mapping, block);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto* pieces = reinterpret_cast<const uint4*>(stage.codes[at.row + 8 * half]);
          uint4 packed[PIECES];
          for (int i = 0; i < PIECES; i++) packed[i] = pieces[(block * PIECES + i) ^ swizzle];
          decode(packed, highs[block][half], mapping, half, values[block % 2][half]);
        }
      }
      multiply(values, stage.x[slice], sums);
      if (slice == 0 && step > 0) ring.leave(step - 1);
    }
  } while (++step < ring.count);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // so that none is read before the wait
  finish(sums, out, out_stride, tokens, n);
}
