// Packed weights times 16-bit activations, on Hopper's warpgroup instructions.
//
// The instruction takes one operand from registers, so the weights are that one: each warpgroup decodes 64 weight rows
// straight into it, while the tensor cores work on the 64 columns before. TMA brings the codes and the activations to
// a ring of stages, which runs on from one tile to the next.
//
// Compiled with the header's definitions, and TOKENS, STAGE_K (columns in a stage), STAGES,
// RESIDENT (thread blocks on an SM), ADDS_RESIDUAL (to float32) and MULTIPLY (the instruction for this many tokens).

#include "halves.cuh"

constexpr int STEP_K = 128, STEPS = (BLOCKS + STEP_K / 32 - 1) / (STEP_K / 32);
constexpr int TILE_N = 128, THREADS = 256, ROW_BYTES = STAGE_K * LOW_BITS / 8;

#include "stream_k.cuh"

struct alignas(64) TensorMap { char opaque[128]; };

// TMA swizzles each row's 16-byte pieces, so that neighbouring rows' pieces lie in different banks.
struct alignas(1024) Stage {
  Input x[STAGE_K / 64][TOKENS][64];
  char codes[TILE_N][ROW_BYTES];
};

struct Shared {
  Stage stages[STAGES];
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

// The instruction's rows g and g + 8 are given weight rows 2g and 2g + 1, so that a lane's sums are adjacent outputs.
struct Place {
  const int part = threadIdx.x % 4, row = threadIdx.x / 4 * 2;
};

struct Tile {
  int first_n, first_token;
  int top;  // its first token that no other tile has

  // TMA is slow to make up rows past the end, so the last tile overlaps the one before. A lone tile's box has only the
  // rows that exist: the sums of the others are never stored.
  static __device__ Tile numbered(unsigned number, int tokens, int n) {
    const unsigned across = (n + TILE_N - 1) / TILE_N;
    const int start = number / across * TOKENS, first_token = min(start, max(tokens - TOKENS, 0));
    return {int(number % across * TILE_N), first_token, start - first_token};
  }
};

// The stages of all this thread block's work, numbered in turn. Whichever warp leaves one last has it filled again.
struct Ring {
  static constexpr int PER_STEP = STEP_K / STAGE_K;

  const TensorMap &x, &codes;
  const Work& work;
  const int tokens, n;

  __device__ void start() const {
    const int count = min(work.steps * PER_STEP, STAGES);
    if (threadIdx.x == 0) {
      asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
      for (int slot = 0; slot < STAGES; slot++) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(slot)));
        shared_memory->leavers[slot] = 0;
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    const int own = threadIdx.x / 32 + threadIdx.x % 32 * (THREADS / 32);  // so that the warps share them out
    const Fetch fetch = fetch_of(min(own, count - 1));
    if (own < count) fetch_codes(fetch);
    await_previous();
    if (own < count) fetch_inputs(fetch);
    __syncwarp();
  }

  __device__ const Stage& enter(int number) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier(number)), "r"(unsigned(number) / STAGES % 2) : "memory");
    return stage(number);
  }

  __device__ void leave(int number) const {
    constexpr unsigned OTHERS = THREADS / 32 - 1;
    if (number + STAGES < work.steps * PER_STEP && threadIdx.x % 32 == 0 &&
        atomicInc(&shared_memory->leavers[unsigned(number) % STAGES], OTHERS) == OTHERS) {
      const Fetch fetch = fetch_of(number + STAGES);
      fetch_codes(fetch);
      fetch_inputs(fetch);
    }
    __syncwarp();
  }

  static __device__ Stage& stage(unsigned number) { return shared_memory->stages[number % STAGES]; }
  static __device__ unsigned barrier(unsigned number) { return address_of(&shared_memory->arrived[number % STAGES]); }

  struct Fetch { int number, column; Tile tile; };

  __device__ Fetch fetch_of(unsigned number) const {
    const Segment segment = work.from(number / PER_STEP);
    const int column = segment.first * STEP_K + number % PER_STEP * STAGE_K;
    return {int(number), column, Tile::numbered(segment.tile, tokens, n)};
  }

  __device__ void fetch_codes(const Fetch& fetch) const {
    const unsigned bytes = min(TOKENS, tokens) * STAGE_K * sizeof(Input) + sizeof(Stage::codes);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(fetch.number)), "r"(bytes) : "memory");
    copy(stage(fetch.number).codes, codes, fetch.column / 8 * LOW_BITS, fetch.tile.first_n, fetch.number);
  }

  __device__ void fetch_inputs(const Fetch& fetch) const {
#pragma unroll
    for (int i = 0; i < STAGE_K / 64; i++) {
      copy(stage(fetch.number).x[i], x, 2 * (fetch.column + 64 * i), fetch.tile.first_token, fetch.number);
    }
  }

  // Past the edges it brings zeros.
  static __device__ void copy(void* to, const TensorMap& from, int byte, int row, int number) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(address_of(to)), "l"(&from), "r"(byte), "r"(row), "r"(barrier(number)) : "memory");
  }
};

// Rows of headers are not aligned as TMA needs. Each part reads every fourth of its two rows, a step early.
struct Headers {
  Planes planes;
  unsigned rows[2];  // their first blocks
  Header coming[2];

  __device__ Headers(const char* weights, int n, int first_n, const Segment& segment) : planes(weights, n, first_n) {
    const int start = segment.first * (STEP_K / 32), end = min(segment.end * (STEP_K / 32), BLOCKS);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      rows[half] = min(Place().row + half, n - 1 - first_n) * BLOCKS;
      prefetch_run(planes.floats, (rows[half] + start) / SUPERBLOCK, (rows[half] + end) / SUPERBLOCK);
      if (FACTORS) prefetch_run(planes.factors, rows[half] + start, rows[half] + end);
      if (HIGH_BITS) prefetch_run(planes.highs, rows[half] + start, rows[half] + end);
    }
    fetch(segment.first);
  }

  template <class T> static __device__ void prefetch_run(const T* plane, unsigned start, unsigned end) {
    constexpr int SECTOR = 32 / sizeof(T);
#pragma unroll 1
    for (unsigned index = start + SECTOR * Place().part; index < end; index += 4 * SECTOR) prefetch(plane + index);
  }

  __device__ void fetch(int step) {
    const int block = step * (STEP_K / 32) + Place().part;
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

// sums = the segment's share of its tile. `number` is that of its first stage.
__device__ void accumulate(const Ring& ring, Headers& headers, const Segment& segment, int number,
                           float (&sums)[TOKENS / 2]) {
  const Place at;
#pragma unroll
  for (float& sum : sums) sum = 0;
  int step = segment.first;
#pragma unroll 1
  do {  // with a way around the loop, the assembler would wait for each instruction by itself
    const Mapping own_mapping = Mapping::of(headers.coming);
    Highs highs[STEP_K / 32][2] = {};
#pragma unroll
    for (int i = 0; i < STEP_K / 16 && HIGH_BITS; i++) {
      highs[i / 2][i % 2] = from_part(headers.coming[i % 2].highs, i / 2);
    }
    headers.fetch(step + 1);
#pragma unroll
    for (int slice = 0; slice < STEP_K / 64; slice++) {
      const int within = slice % (STAGE_K / 64);
      const Stage& stage = within ? ring.stage(number - 1) : ring.enter(number++);
      Pair values[2][2][4];
#pragma unroll
      for (int block = 0; block < 2; block++) {
        const Mapping mapping = from_part(own_mapping, 2 * slice + block);
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto* pieces = reinterpret_cast<const uint4*>(stage.codes[at.row + half]);
          const int swizzle = (at.row + half) * ROW_BYTES / 128 % (ROW_BYTES / 16);
          uint4 packed[PIECES];
          for (int i = 0; i < PIECES; i++) packed[i] = pieces[((2 * within + block) * PIECES + i) ^ swizzle];
          decode(packed, highs[2 * slice + block][half], mapping, half, values[block][half]);
        }
      }
      multiply(values, stage.x[within], sums);
      if (within == 0 && (slice > 0 || step > segment.first)) ring.leave(number - 2);
    }
  } while (++step < segment.end);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // so that none is read before the wait
  ring.leave(number - 1);
}

// Straight from the registers. sums[4 * j + 2 * half + t] is for the lane's weight row `half` and token 8j + 2 * part + t.
template <bool IS_PLAIN>
__device__ void store_tile(const float (&sums)[TOKENS / 2], const Tile& tile, Output* out, long long stride, int tokens, int n) {
  constexpr int WIDTH = GATED ? 1 : 2, AT_ONCE = smaller(TOKENS / 4, TOKENS % 64 ? 4 : 16);
  struct alignas(WIDTH * sizeof(Output)) Outputs { Output at[WIDTH]; };
  const Place at;
  const int own_n = tile.first_n + at.row, height = min(TOKENS, tokens);
  if (own_n >= n) return;
  out += (tile.first_token + 2 * at.part) * stride + own_n / (2 / WIDTH);
  auto offset = [](int i) { return i / 2 * 8 + i % 2; };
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
      const float first = sums[i / 2 * 4 + i % 2] * SHORTFALL, second = sums[i / 2 * 4 + i % 2 + 2] * SHORTFALL;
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
      const float pair[] = {sums[i / 2 * 4 + i % 2] * SHORTFALL, sums[i / 2 * 4 + i % 2 + 2] * SHORTFALL};
      Outputs& run = runs[i - first];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) store(run.at + j, epilogue(pair[j], GATED ? pair[1] : widen(run.at[j])));
      move(i, place(i), run);
    }
  }
}

__device__ void prefetch_residuals(const Tile& tile, const Output* out, long long stride, int tokens, int n) {
  constexpr int LINE = 128 / sizeof(Output), LINES = TILE_N / LINE;
  for (int line = threadIdx.x; line < min(TOKENS, tokens) * LINES; line += THREADS) {
    prefetch(out + (tile.first_token + line / LINES) * stride + min(tile.first_n + line % LINES * LINE, n - 1));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
warpgroup_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap codes, const char* weights,
                 int tokens, int n, Output* out, long long out_stride, int tiles, int split_tiles, Partial* partials) {
  const Work work(tiles, split_tiles);
  const Ring ring{x, codes, work, tokens, n};
  const bool is_aligned = GATED || (reinterpret_cast<size_t>(out) / sizeof(Output) | out_stride | n) % 2 == 0;
  release_next();
  Segment segment = work.from(0);
  Tile tile = Tile::numbered(segment.tile, tokens, n);
  Headers headers(weights, n, tile.first_n, segment);
  ring.start();

  for (int done = 0; done < work.steps;) {
    if (READS_RESIDUAL && segment.first == 0) prefetch_residuals(tile, out, out_stride, tokens, n);
    float sums[TOKENS / 2];
    accumulate(ring, headers, segment, done * Ring::PER_STEP, sums);
    const Segment ended = segment;
    const Tile summed = tile;
    if ((done += ended.end - ended.first) < work.steps) {
      segment = work.from(done), tile = Tile::numbered(segment.tile, tokens, n);
      headers = Headers(weights, n, tile.first_n, segment);
    }
    if (!work.gather(ended, partials, sums)) continue;
    if (is_aligned && summed.top == 0 && tokens >= TOKENS) store_tile<true>(sums, summed, out, out_stride, tokens, n);
    else store_tile<false>(sums, summed, out, out_stride, tokens, n);
  }
}
