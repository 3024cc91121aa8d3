// Stream-K: thread blocks take equal runs of the steps of the first tiles, and then whole tiles in turn. So none idles
// in a last wave. A tile that is split belongs to the thread block that has its first step, which it reaches last.
// The others hand it their sums, which it adds in a fixed order.
//
// It needs STEPS (in a tile), CONSUMERS (threads), SUMS (of each) and CLUSTER, whose thread blocks count as one.

struct Segment { int tile, first, end; };  // steps of one tile

// What a thread block hands over. Scratch memory may hold anything, so a flag is set only if it has one 64-bit value.
struct Partial {
  static constexpr unsigned long long READY = 0xFFC5A17E9D3B62C1ull;

  float4 sums[SUMS / 4][CONSUMERS];
  unsigned long long flags[32];  // for each warp
};

struct Work {
  // A thread block waits only for later ranks, which are earlier blocks and so have started.
  const unsigned ranks = gridDim.x / CLUSTER, rank = ranks - 1 - blockIdx.x / CLUSTER, split_tiles;
  const int start = start_of(rank), split_steps = start_of(rank + 1) - start, steps;

  __device__ Work(int tiles, int split_tiles)
      : split_tiles(split_tiles), steps(split_steps + (tiles - split_tiles + ranks - 1 - rank) / ranks * STEPS) {}

  __device__ int start_of(unsigned rank) const { return split_tiles * STEPS * rank / ranks; }

  // From one of this thread block's steps to the end of its share of that tile.
  __device__ Segment from(unsigned step) const {
    if (step < split_steps) {
      const int first = (start + step) % STEPS;
      return {int((start + step) / STEPS), first, min(first + split_steps - int(step), STEPS)};
    }
    step -= split_steps;
    return {int(split_tiles + rank + step / STEPS * ranks), int(step % STEPS), STEPS};
  }

  // Returns whether the sums are now the whole tile's.
  __device__ bool gather(const Segment& segment, Partial* partials, float (&sums)[SUMS]) const {
    const unsigned warp = threadIdx.x / 32;
    partials += blockIdx.x % CLUSTER * ranks;
    if (segment.first > 0) {
#pragma unroll
      for (int i = 0; i < SUMS / 4; i++) {
        __stcg(&partials[rank].sums[i][threadIdx.x], float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
      }
      __syncwarp();
      if (threadIdx.x % 32 == 0) {
        asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(partials[rank].flags + warp), "l"(Partial::READY) : "memory");
      }
      return false;
    }
#pragma unroll 1
    for (int peer = rank + 1; segment.end < STEPS && start_of(peer) < (segment.tile + 1) * STEPS; peer++) {
      unsigned long long* const flag = partials[peer].flags + warp;
      for (unsigned long long seen = 0; seen != Partial::READY;) {
        asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      }
      __syncwarp();
      if (threadIdx.x % 32 == 0) *flag = 0;
#pragma unroll
      for (int i = 0; i < SUMS / 4; i++) {
        const float4 four = __ldcg(&partials[peer].sums[i][threadIdx.x]);
        sums[4 * i] += four.x, sums[4 * i + 1] += four.y, sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
      }
    }
    return true;
  }
};
