// Packed weights times many rows of 16-bit activations.
//
// Producer warps bring both to a ring of stages in shared memory. The tensor cores take one operand from registers, so
// the weights are that one: each consumer warp decodes its 16 weight rows straight into it.
//
// Compiled with the header's definitions, and TOKENS and TILE_N (a tile's sides), STAGE_K (columns in a stage), STAGES,
// SHARED_BYTES, CLUSTER (thread blocks), ADDS_RESIDUAL (to float32), PIPELINE (a header) and, for Hopper's, WGMMA.

#include "halves.cuh"

constexpr int STEP_K = 128, STEPS = (BLOCKS + STEP_K / 32 - 1) / (STEP_K / 32), PER_STEP = STEP_K / STAGE_K;
constexpr int CONSUMERS = 2 * TILE_N, THREADS = CONSUMERS + 128, SUMS = TOKENS / 2;

#include PIPELINE
#include "stream_k.cuh"
#include "tile.cuh"
#include "producers.cuh"

// One block of a lane's two rows.
struct Block {
  uint4 codes[2][PIECES];
  Highs highs[2];
  Mapping mapping;

  __device__ void load(unsigned slot, int block) {
    const unsigned top = Place().row;
    const auto* pieces = reinterpret_cast<const uint4*>(ring->stages[slot].codes);
    mapping = ring->headers[slot].mappings[top / 2][block];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (HIGH_BITS) highs[half] = ring->headers[slot].highs[top / 2][half][block];
      for (int i = 0; i < PIECES; i++) codes[half][i] = pieces[swizzled<ROW_BYTES>(top + half, block * PIECES + i)];
    }
  }

  // The instruction wants this lane to hold values 8j + 2 * part and the next.
  __device__ Pair pair(int half, int j) const {
    const unsigned *words = &codes[half][0].x + j * PIECES, part = Place().part, own_bytes = 0x101 * part + 0x400;
    if (BITS == 8) return mapping.decode<0, 0>(permute(*words, words[PIECES - 1], 0x202 * part + 0x100), half, j);
    if (BITS == 4) return mapping.decode<0, 4>(permute(*words, *words, own_bytes), half, j);
    const unsigned high = highs[half].at[2 * j * HIGH_BITS / 8], fields = permute(high, high >> HIGH_BITS, own_bytes);
    const unsigned nibbles = permute(*words, *words >> 4, own_bytes);
    return mapping.decode<0, 0>(merge_nibbles(nibbles, above_nibble(fields, 2 * j * HIGH_BITS % 8)), half, j);
  }

  __device__ Fragment sixteen(int i) const {
    return {pair(0, 2 * i).bits, pair(1, 2 * i).bits, pair(0, 2 * i + 1).bits, pair(1, 2 * i + 1).bits};
  }
};

// A consumer's place in the ring.
struct Reader {
  int refills;  // still to come. A thread block that waits for none may have ended, and so must hear of no release.
  unsigned slot = 0, lap = 0, held = 0;

  __device__ unsigned take() {
    const unsigned taken = slot;
    ring->full[slot].wait(lap);
    if (++slot == STAGES) slot = 0, lap++;
    return taken;
  }

  __device__ void release_oldest() {
    if (refills-- > 0) release(ring->empty[held]);
    if (++held == STAGES) held = 0;
  }
};

// sums = the segment's share of its tile.
__device__ void accumulate(Reader& reader, const Segment& segment, float (&sums)[SUMS]) {
  constexpr int SLICES = STAGE_K / 64;
#pragma unroll
  for (float& sum : sums) sum = 0;
  int step = segment.first;
#pragma unroll 1
  do {  // with a way around the loop, the assembler would wait for each instruction by itself
    unsigned slot;
    Block blocks[STAGE_BLOCKS];
#pragma unroll
    for (int slice = 0; slice < STEP_K / 64; slice++) {
      const int within = slice % SLICES;
      if (within == 0) slot = reader.take();
#pragma unroll
      for (int i = 0; i < STAGE_BLOCKS; i++) {
        if (TOKENS <= 64 ? within == 0 : i / 2 == within) blocks[i].load(slot, i);  // early, if the registers allow
      }
      const Block &left = blocks[2 * within], &right = blocks[2 * within + 1];
      const Fragment weights[] = {left.sixteen(0), left.sixteen(1), right.sixteen(0), right.sixteen(1)};
      multiply_slice(weights, ring->stages[slot].x[within], sums);
      const bool is_late = within == 0 && (slice > 0 || step > segment.first);
      if (MULTIPLIES_LATE ? is_late : within == SLICES - 1) reader.release_oldest();
    }
  } while (++step < segment.end);
  await_sums(sums);
  if (MULTIPLIES_LATE) reader.release_oldest();
}

__device__ void consume(const Work& work, const float* bias, int tokens, int n, Output* out, long long stride,
                        Partial* partials) {
  const bool is_aligned = GATED || (reinterpret_cast<size_t>(out) / sizeof(Output) | stride | n) % 2 == 0;
  Reader reader{work.steps * PER_STEP - STAGES};
  for (int done = 0; done < work.steps;) {
    const Segment segment = work.from(done);
    const Tile tile = Tile::numbered(segment.tile, tokens, n);
    if (READS_RESIDUAL && segment.first == 0) prefetch_residuals(tile, out, stride, tokens, n);
    const float2 biases = biases_of(tile, bias, n);
    if (done == 0) await_previous();
    float sums[SUMS];
    accumulate(reader, segment, sums);
    done += segment.end - segment.first;
    if (!work.gather(segment, partials, sums)) continue;
    if (is_aligned && tile.top == 0 && tokens >= TOKENS) store_tile<true>(sums, biases, tile, out, stride, tokens, n);
    else store_tile<false>(sums, biases, tile, out, stride, tokens, n);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER)
#endif
tiled_matmul(const __grid_constant__ Operand x, long long x_stride, const __grid_constant__ Operand codes,
             const char* weights, const float* bias, int tokens, int n, Output* out, long long out_stride, int tiles,
             int split_tiles, Partial* partials) {
  release_next();
  if (threadIdx.x < STAGES) {
    ring->full[threadIdx.x].expect(32 + FILL_ARRIVALS);
    ring->empty[threadIdx.x].expect(CLUSTER * CONSUMERS / 32);
  }
  publish_barriers();
  if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= CONSUMERS) {
    share_out_registers<true>();
    produce(Work(tiles, split_tiles), Copier{x, codes, x_stride, tokens, n}, weights);
  } else {
    share_out_registers<false>();
    consume(Work(tiles, split_tiles), bias, tokens, n, out, out_stride, partials);
  }
}
