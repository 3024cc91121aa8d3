// Packed weights times 16-bit activations, on Hopper's warpgroup instructions.
//
// The instruction takes one operand from registers, so the weights are that one: each warpgroup decodes 64 features
// straight into it, while the tensor cores work on the 64 columns before. The copy engine brings the codes and the
// activations to a ring of stages. The thread blocks of a cluster share out the depth, and add up in a fixed order.
//
// Compiled with these defined: Input and Output (element types), INPUT_PAIR (PTX's name for two inputs), Scale, BITS
// (of a code), GROUPS (of four warps), TOKENS, DEPTH (columns in a stage), STAGES, MULTIPLY (the instruction for this
// many tokens), GATED, READS_RESIDUAL, and EPILOGUE (a body).

#include "common.cuh"

constexpr int FEATURES = 64 * GROUPS, THREADS = 128 * GROUPS, ROW_BYTES = DEPTH * BITS / 8;

struct alignas(64) TensorMap { char opaque[128]; };

// The copy engine swizzles each row's 16-byte pieces, so that eight rows' pieces lie in different banks.
struct alignas(1024) Stage {
  Input x[DEPTH / 64][TOKENS][64];
  char codes[FEATURES][ROW_BYTES];
};

struct Shared {
  union {
    Stage stages[STAGES];
    float sums[TOKENS][FEATURES + 4];
  };
  unsigned long long arrived[STAGES];  // a barrier for each stage
  unsigned leavers[STAGES];
};

extern __shared__ __align__(1024) Shared shared_memory[];

__device__ unsigned address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ float epilogue(float first, float second) { EPILOGUE }

// Two inputs in a register, and arithmetic on both.
struct Pair {
  unsigned bits;

  static __device__ Pair of(float low, float high) {
    Pair pair;
    asm("cvt.rn." INPUT_PAIR ".f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    return pair;
  }

  __device__ Pair fma(Pair factor, Pair term) const {
    Pair result;
    asm("fma.rn." INPUT_PAIR " %0, %1, %2, %3;" : "=r"(result.bits) : "r"(bits), "r"(factor.bits), "r"(term.bits));
    return result;
  }

  __device__ Pair times(Pair other, int half) const {
    unsigned short halves[2];
    Pair result;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(other.bits));
    asm("{ .reg .b32 both; mov.b32 both, {%2, %2}; mul.rn." INPUT_PAIR " %0, %1, both; }"
        : "=r"(result.bits) : "r"(bits), "h"(halves[half]));
    return result;
  }
};

// A byte n put under the bits HIGH is the float BASE + n * UNIT. One multiply-add then gives exactly code / GAIN.
constexpr int ZERO_POINT = 1 << (BITS - 1);
template <class T> struct Embedding;
template <> struct Embedding<float16> {
  static constexpr unsigned HIGH = 0x64006400;
  static constexpr double BASE = 1024, UNIT = 1, GAIN = ZERO_POINT;  // scale * GAIN is in range if the weights are
};
template <> struct Embedding<bfloat16> {
  static constexpr unsigned HIGH = 0;  // a subnormal, since no normal one has eight bits to spare
  static constexpr double BASE = 0, UNIT = 0x1p-133, GAIN = 128;
};
using Embedded = Embedding<Input>;

// Of a block's values, the instruction wants this lane to hold 8j + 2 * part and the next, for each j.
__device__ void decode(const uint4 (&block)[BITS / 4], Pair scales, int half, Pair (&values)[4]) {
  constexpr double LOW = 1 / (Embedded::UNIT * Embedded::GAIN), HIGH = BITS == 4 ? LOW / 16 : LOW;
  constexpr double ZERO = ZERO_POINT / Embedded::GAIN;
  const Pair step = Pair::of(LOW, HIGH), origin = Pair::of(-Embedded::BASE * LOW - ZERO, -Embedded::BASE * HIGH - ZERO);
  const unsigned* words = &block[0].x;
  const unsigned part = threadIdx.x % 4, selector = BITS == 4 ? 0x101 * part : 0x202 * part + 0x100;
  const unsigned mask = BITS == 4 ? 0x00F0000F : 0x00FF00FF, flip = Embedded::HIGH | (BITS == 4 ? 0 : 0x00800080);
#pragma unroll
  for (int j = 0; j < 4; j++) {
    Pair codes;
    asm("prmt.b32 %0, %1, %2, %3; lop3.b32 %0, %0, %4, %5, 0x6A;"  // (bytes & mask) ^ flip
        : "=&r"(codes.bits)
        : "r"(words[j * BITS / 4]), "r"(words[j * BITS / 4 + BITS / 8]), "r"(selector), "r"(mask), "r"(flip));
    values[j] = codes.fma(step, origin).times(scales, half);
  }
}

struct Place {
  const int part = threadIdx.x % 4, row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // it also has row + 8
  const int first_feature = FEATURES * blockIdx.x, first_token = TOKENS * blockIdx.y;
};

// The stages for this thread block's share of the depth. Whichever warp leaves a stage last has it filled again.
struct Ring {
  const TensorMap &x, &codes;
  const int first, count;  // in steps of DEPTH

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
    constexpr unsigned BYTES = sizeof(Stage::x) + sizeof(Stage::codes);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(step)), "n"(BYTES) : "memory");
    copy(stage(step).codes, codes, (first + step) * ROW_BYTES, Place().first_feature, step);
  }

  __device__ void fetch_inputs(int step) const {
#pragma unroll
    for (int i = 0; i < DEPTH / 64; i++) {
      copy(stage(step).x[i], x, 2 * ((first + step) * DEPTH + 64 * i), Place().first_token, step);
    }
  }

  // Past the edges it brings zeros.
  static __device__ void copy(void* to, const TensorMap& from, int byte, int row, int step) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(address_of(to)), "l"(&from), "r"(byte), "r"(row), "r"(barrier(step)) : "memory");
  }
};

// Rows of scales are not aligned as the copy engine needs. Each part reads every fourth of its two rows, a step early.
struct Scales {
  const Scale* rows[2];
  const int blocks;
  Scale coming[DEPTH / 128][2];

  __device__ Scales(const Scale* all, int features, int blocks, const Ring& ring) : blocks(blocks) {
    const Place at;
    constexpr int SECTOR = 32 / sizeof(Scale);
    const int start = ring.first * (DEPTH / 32), end = min(start + ring.count * (DEPTH / 32), blocks);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      rows[half] = all + (size_t)min(at.first_feature + at.row + 8 * half, features - 1) * blocks;
#pragma unroll 1
      for (int block = start + SECTOR * at.part; block < end; block += 4 * SECTOR) prefetch(rows[half] + block);
    }
    fetch(ring.first);
  }

  __device__ void fetch(int step) {
#pragma unroll
    for (int i = 0; i < DEPTH / 128; i++) {
      const int block = step * (DEPTH / 32) + 4 * i + Place().part;
      for (int half = 0; half < 2; half++) coming[i][half] = block < blocks ? rows[half][block] : Scale{};
    }
  }

  __device__ Pair take(int i) const {
    return Pair::of(widen(coming[i][0]) * float(Embedded::GAIN), widen(coming[i][1]) * float(Embedded::GAIN));
  }
};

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
    total = {total.x + x.x, total.y + x.y, total.z + x.z, total.w + x.w};
  }
  return total;
}

// Four adjacent products make one run of the output, which may be cut short or lie off its boundary.
constexpr int RUN = GATED ? 2 : 4;
struct alignas(RUN * sizeof(Output)) Run { Output at[RUN]; };

__device__ void finish_run(float4 four, Output* out, int count) {
  const bool is_whole = count >= RUN && reinterpret_cast<size_t>(out) % sizeof(Run) == 0;
  const float products[] = {four.x, four.y, four.z, four.w};
  Run run;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const float second = GATED ? products[2 * i % 4 + 1] : READS_RESIDUAL && i < count ? widen(out[i]) : 0;
    store(run.at + i, epilogue(products[i * 4 / RUN], second));
    if (!is_whole && i < count) out[i] = run.at[i];
  }
  if (is_whole) *reinterpret_cast<Run*>(out) = run;
}

// A lane's sums lie across tokens, so they pass through shared memory to be stored along features.
__device__ void finish(const float (&sums)[TOKENS / 2], Output* out, long long out_stride, int tokens, int features) {
  const Place at;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) shared_memory->sums[i / 4 * 8 + 2 * at.part + i % 2][at.row + i / 2 % 2 * 8] = sums[i];
  meet_cluster();
  constexpr int ACROSS = FEATURES / 4, DOWN = THREADS / ACROSS;
  const int column = threadIdx.x % ACROSS * 4, first = (at.first_feature + column) / 4 * RUN;
  const int height = min(TOKENS, tokens - at.first_token), width = features / (4 / RUN);
#pragma unroll 4
  for (int token = DOWN * blockIdx.z + threadIdx.x / ACROSS; token < height; token += DOWN * gridDim.z) {
    Output* row = out + (at.first_token + token) * out_stride;
    finish_run(cluster_total(&shared_memory->sums[token][column]), row + first, width - first);
  }
  if (gridDim.z > 1) meet_cluster();  // its shared memory must outlast the others' reads
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
warpgroup_product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes, const Scale* all_scales,
                  int blocks, int tokens, int features, Output* out, long long out_stride) {
  const Place at;
  const int steps = (blocks + DEPTH / 32 - 1) / (DEPTH / 32), first = steps * blockIdx.z / gridDim.z;
  const Ring ring{x, codes, first, int(steps * (blockIdx.z + 1) / gridDim.z) - first};
  release_next();
  Scales scales(all_scales, features, blocks, ring);
  ring.start();

  const int swizzle = at.row * ROW_BYTES / 128 % (ROW_BYTES / 16);
  float sums[TOKENS / 2] = {};
  int step = 0;
#pragma unroll 1
  do {  // with a way around the loop, the assembler would wait for each instruction by itself
    Pair own_scales[DEPTH / 128];
#pragma unroll
    for (int i = 0; i < DEPTH / 128; i++) own_scales[i] = scales.take(i);
    scales.fetch(first + step + 1);
    const Stage& stage = ring.enter(step);
#pragma unroll
    for (int slice = 0; slice < DEPTH / 64; slice++) {
      Pair values[2][2][4];
#pragma unroll
      for (int block = 2 * slice; block < 2 * slice + 2; block++) {
        const Pair both_scales = {__shfl_sync(ALL_LANES, own_scales[block / 4].bits, block % 4, 4)};
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto* pieces = reinterpret_cast<const uint4*>(stage.codes[at.row + 8 * half]);
          uint4 packed[BITS / 4];
          for (int i = 0; i < BITS / 4; i++) packed[i] = pieces[(block * BITS / 4 + i) ^ swizzle];
          decode(packed, both_scales, half, values[block % 2][half]);
        }
      }
      multiply(values, stage.x[slice], sums);
      if (slice == 0 && step > 0) ring.leave(step - 1);
    }
  } while (++step < ring.count);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // so that none is read before the wait
  finish(sums, out, out_stride, tokens, features);
}
