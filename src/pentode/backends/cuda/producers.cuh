// The producer warps of a tiled matmul, which fill its ring.

constexpr int PRODUCER_WARPS = smaller(4, STAGES);  // with more, one could mistake an earlier lap for its own
static_assert(STAGES <= 2 * PRODUCER_WARPS);

template <class T, int COUNT> struct alignas(smaller(COUNT * sizeof(T), 16)) Adjacent { T at[COUNT]; };

// A plane's items for one row of a stage, of which so many exist. The others are zeros.
template <class T> __device__ Adjacent<T, STAGE_BLOCKS> load_row(const T* first, int count) {
  constexpr bool IS_WHOLE = BLOCKS % (STEP_K / 32) == 0;  // and so aligned
  Adjacent<T, STAGE_BLOCKS> row;
  if (IS_WHOLE) row = *reinterpret_cast<const Adjacent<T, STAGE_BLOCKS>*>(first);
#pragma unroll
  for (int i = 0; i < STAGE_BLOCKS && !IS_WHOLE; i++) row.at[i] = i < count ? first[i] : T{};
  return row;
}

// A producer lane's pairs of rows. Rows of headers are not aligned as TMA needs, and the consumers have no time to
// work out their mappings.
struct HeaderRows {
  struct {
    Adjacent<Highs, STAGE_BLOCKS> highs;
    Adjacent<Floats, STAGE_BLOCKS> floats;
    Adjacent<Factors, STAGE_BLOCKS> factors;
  } rows[TILE_N / 64][2] = {};

  __device__ HeaderRows(const Fetch& fetch, const char* weights, int n) {
    const int first_n = min(fetch.first_n, n - 1), count = BLOCKS - fetch.column / 32;
    const Planes planes(weights, n, first_n);
#pragma unroll
    for (int i = 0; i < TILE_N / 32; i++) {
      const int own = i / 2 * 64 + threadIdx.x % 32 * 2 + i % 2;
      const unsigned block = min(own, n - 1 - first_n) * BLOCKS + fetch.column / 32;
      auto& row = rows[i / 2][i % 2];
      if (HIGH_BITS) row.highs = load_row(planes.highs + block, count);
      if (FACTORS) row.factors = load_row(planes.factors + block, count);
      if (SUPERBLOCK == 1) row.floats = load_row(planes.floats + block, count);
      else row.floats.at[0] = planes.floats[block / SUPERBLOCK];
    }
  }

  __device__ void store(unsigned slot) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 64; i++) {
      Adjacent<Mapping, STAGE_BLOCKS> mappings;
      const unsigned pair = 32 * i + threadIdx.x % 32;
#pragma unroll
      for (int block = 0; block < STAGE_BLOCKS; block++) {
        auto header = [&](int half) -> Header {
          const auto& row = rows[i][half];
          return {row.highs.at[block], row.floats.at[block / SUPERBLOCK], row.factors.at[block]};
        };
        mappings.at[block] = Mapping::of({header(0), header(1)});
      }
      reinterpret_cast<decltype(mappings)&>(ring->headers[slot].mappings[pair]) = mappings;
#pragma unroll
      for (int half = 0; half < 2 && HIGH_BITS; half++) {
        reinterpret_cast<Adjacent<Highs, STAGE_BLOCKS>&>(ring->headers[slot].highs[pair][half]) = rows[i][half].highs;
      }
    }
    ring->full[slot].arrive();
  }
};

// The warps take the stages in turn. The first lap's weights come while the kernel before is still running.
__device__ void produce(const Work& work, const Copier& copier, const char* weights) {
  const int warp = __shfl_sync(ALL_LANES, (threadIdx.x - CONSUMERS) / 32, 0), count = work.steps * PER_STEP;
  const int first_lap = min(count, STAGES);
  auto fetch_of = [&](unsigned number) {
    const Segment segment = work.from(number / PER_STEP);
    const Tile tile = Tile::numbered(segment.tile, copier.tokens, copier.n);
    const int column = segment.first * STEP_K + number % PER_STEP * STAGE_K;
    return Fetch{number % STAGES, tile.first_n, tile.first_token, column};
  };
  if (warp >= PRODUCER_WARPS) return;

  int number = warp;
#pragma unroll 1
  for (; number < first_lap; number += PRODUCER_WARPS) {
    const Fetch fetch = fetch_of(number);
    const HeaderRows headers(fetch, weights, copier.n);
    copier.fetch_codes(fetch);
    headers.store(fetch.slot);
  }
  const Fetch early[] = {fetch_of(warp), fetch_of(warp + PRODUCER_WARPS)};
  await_previous();
  if (warp < first_lap) copier.fetch_inputs(early[0]);
  if (warp + PRODUCER_WARPS < first_lap) copier.fetch_inputs(early[1]);

#pragma unroll 1
  for (; number < count; number += PRODUCER_WARPS) {
    const Fetch fetch = fetch_of(number);
    const HeaderRows headers(fetch, weights, copier.n);
    ring->empty[fetch.slot].wait(number / STAGES - 1);
    copier.fetch_codes(fetch);
    copier.fetch_inputs(fetch);
    headers.store(fetch.slot);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}
