// A persistent kernel's attention. A thread block takes each slot's head, from the last SPARE_BLOCKS on and round to
// the first. Those have the least of the matmuls to do, so their keys and values are loaded before the query comes.
//
// A kind has Cache (a type), HEADS, HEAD_SIZE, APPENDS (to a cache), REACH (of the bias, or -1 for none) and SCALE.

constexpr float NO_SCORE = -1e30f;

struct Slots {
  const int *state, *cache_indirection;
  int capacity;
};

__device__ float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
  return x;
}

// A lane's eight of a key and of its value. One that stands for no key has a bias of minus infinity.
struct Entry {
  float key[8], value[8], bias;

  // The empty assembly has them widened now, and not once the query has come.
  template <class T> static __device__ Entry of(Eight<T> key, Eight<T> value, float bias) {
    Entry entry;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      entry.key[i] = widen(key.at[i]), entry.value[i] = widen(value.at[i]);
      asm volatile("" : "+f"(entry.key[i]), "+f"(entry.value[i]));
    }
    entry.bias = bias;
    return entry;
  }
};

// A warp's share of a softmax. LANES lanes take a key together, and the maximum is the whole warp's.
template <int LANES> struct Softmax {
  struct Shares { float maxima[BLOCK_WARPS], totals[BLOCK_WARPS], contexts[BLOCK_WARPS][8 * LANES]; };

  float maximum = NO_SCORE, total = 0, context[8] = {};

  template <int N> __device__ void add(const Eight<float>& query, const Entry (&entries)[N]) {
    float scores[N] = {}, top = maximum;
#pragma unroll
    for (int n = 0; n < N; n++) {
#pragma unroll
      for (int i = 0; i < 8; i++) scores[n] += query.at[i] * entries[n].key[i];
      scores[n] = add_lanes<LANES - 1>(scores[n]) + entries[n].bias;
      top = fmaxf(top, scores[n]);
    }
#pragma unroll
    for (int bit = LANES; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
    const float decay = exponential(maximum - top);
    maximum = top, total *= decay;
#pragma unroll
    for (int i = 0; i < 8; i++) context[i] *= decay;
#pragma unroll
    for (int n = 0; n < N; n++) {
      const float weight = exponential(scores[n] - top);
      total += weight;
#pragma unroll
      for (int i = 0; i < 8; i++) context[i] += weight * entries[n].value[i];
    }
  }

  // The first threads each get one value of the whole thread block's result.
  __device__ float finish(Shares& shares, unsigned thread) {
    constexpr int KEPT = LANES / 4;
    const unsigned warp = thread / 32, lane = thread % 32;
    shares.maxima[warp] = maximum, shares.totals[warp] = add_lanes<32 - LANES>(total);
    add_and_share<8, 16, LANES>(context, lane);
#pragma unroll
    for (int i = 0; i < KEPT; i++) shares.contexts[warp][lane % LANES * 8 + lane / LANES * KEPT + i] = context[i];
    __syncthreads();
    if (thread >= 8 * LANES) return 0;
    float top = NO_SCORE, sum = 0, result = 0;
#pragma unroll
    for (int w = 0; w < BLOCK_WARPS; w++) top = fmaxf(top, shares.maxima[w]);
#pragma unroll
    for (int w = 0; w < BLOCK_WARPS; w++) {
      const float weight = exponential(shares.maxima[w] - top);
      sum += weight * shares.totals[w], result += weight * shares.contexts[w][thread];
    }
    return sum == 0 ? 0 : __fdividef(result, sum);
  }
};

// Returns whether this thread block took part.
template <class Kind> __device__ bool attend(const Context& ctx, const Slots& slots) {
  using Vector = Eight<typename Kind::Cache>;
  constexpr int LANES = Kind::HEAD_SIZE / 8, KEYS = THREADS / LANES, REACH = Kind::REACH;
  constexpr int WIDTH = Kind::HEADS * LANES;  // of a row's keys, in vectors
  struct Stage {
    Eight<float> query[LANES];
    Vector new_kv[2][LANES];  // the key and the value
    typename Softmax<LANES>::Shares shares;
  };
  static_assert(sizeof(Stage) <= STAGE_BYTES);
  const unsigned pair = (blockIdx.x + SPARE_BLOCKS) % BLOCKS, slot = pair / Kind::HEADS, head = pair % Kind::HEADS;
  if (slot >= ctx.exchange.tokens) return false;

  const Step& step = ctx.step;
  const int *state = slots.state + slot * FIELDS, *cache_indirection = slots.cache_indirection + slot * slots.capacity;
  const int position = state[POSITION], start = state[SOURCE_START], part = ctx.thread % LANES;
  const bool appends = Kind::APPENDS && !state[DONE];
  const int own_row = appends ? cache_indirection[position] : 0;
  const int count = state[DONE] ? 0 : Kind::APPENDS ? position : state[SOURCE_LENGTH];
  auto key_at = [&](size_t row) {
    return reinterpret_cast<Vector*>(step.matrix) + row * 2 * WIDTH + head * LANES + part;
  };
  auto bias_at = [&](int index) {
    return REACH < 0 ? 0 : step.vector[head * (2 * REACH + 1) + REACH + min(max(position - index, 0), REACH)];
  };

  Entry entries[2];
  auto fetch = [&](int first) {
    Vector keys[2] = {}, values[2] = {};
    float biases[2] = {-INFINITE, -INFINITE};
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const int index = first + n * KEYS + ctx.thread / LANES;
      if (index >= count) continue;
      const Vector* key = key_at(Kind::APPENDS ? cache_indirection[index] : start + index);
      keys[n] = load_once(key), values[n] = load_once(key + WIDTH), biases[n] = bias_at(index);
    }
#pragma unroll
    for (int n = 0; n < 2; n++) entries[n] = Entry::of(keys[n], values[n], biases[n]);
  };
  fetch(0);

  const bool is_new = ctx.thread >= THREADS - LANES;  // the last lanes have the fewest earlier keys
  const float new_kv_bias = appends && is_new ? bias_at(position) : -INFINITE;
  Element* const out = ctx.exchange.place(slot, step.out + head * Kind::HEAD_SIZE + ctx.thread);

  Stage& stage = *static_cast<Stage*>(ctx.stage);
  if (const unsigned which = ctx.thread / LANES; which < 1 + 2 * appends) {
    const int column = (which ? step.second + (which - 1) * 8 * WIDTH : step.input) + head * Kind::HEAD_SIZE + 8 * part;
    Eight<Element> got[1];
    ctx.exchange.receive({ctx.exchange.place(slot, column)}, got);
    Eight<float> scaled;
    Vector narrowed;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      store(narrowed.at + i, widen(got[0].at[i]));
      scaled.at[i] = widen(got[0].at[i]) * Kind::SCALE;
    }
    if (which) stage.new_kv[which - 1][part] = narrowed;
    else stage.query[part] = scaled;
  }
  __syncthreads();

  Softmax<LANES> softmax;
  const Eight<float> query = stage.query[part];
  if (appends && ctx.thread >= THREADS - 32) {
    softmax.add(query, {Entry::of(stage.new_kv[0][part], stage.new_kv[1][part], new_kv_bias)});
    Vector* cached = key_at(own_row);
    if (is_new) cached[0] = stage.new_kv[0][part], cached[WIDTH] = stage.new_kv[1][part];
  }
  for (int first = 0; first + ctx.thread / 32 * (32 / LANES) < count; first += 2 * KEYS) {
    if (first) fetch(first);
    softmax.add(query, entries);
  }
  const float result = softmax.finish(stage.shares, ctx.thread);
  if (ctx.thread < Kind::HEAD_SIZE) {
    const float pair[] = {result, __shfl_down_sync(ALL_LANES, result, 1)};
    if (ctx.thread % 2 == 0) ctx.exchange.send(out, pair);
  }
  return true;
}
