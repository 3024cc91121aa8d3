// Attention for one query a slot, on the tensor cores. A thread block takes one head of a slot, or of up to eight beams
// that share their keys. Its warps take chunks of 16 keys in turn, each through a ring of its own in shared memory.
//
// The keys are the instruction's rows and the queries its columns, so lane (group, part) has the scores of keys group
// and group + 8 for queries 2 * part and the next.
//
// Compiled with these defined: Input (an element type), INPUT_PTX, HEAD_SIZE, WARPS, DEPTH (chunks in a ring), APPENDS,
// HAS_BIAS, SCALE, and the columns of the slots' state.

#include "mma.cuh"

constexpr int CHUNK = 16, QUERIES = 8, PIECES = HEAD_SIZE / 8, WIDTH = 2 * PIECES;  // a piece is 16 bytes
constexpr float NO_SCORE = -1e30f;  // a finite start for the running maximum, so that no keys give zeros and not NaN
constexpr float UNSCALE = 1 / SCALE;  // for the bias, from which the products start

using Chunk = uint4[CHUNK][WIDTH + 1];  // keys, then values, padded to keep the rows in different banks

union Share {
  Chunk ring[DEPTH];
  struct { float context[QUERIES][HEAD_SIZE + 4], maxima[QUERIES], totals[QUERIES]; };
};

extern __shared__ Share shares[];

// The keys and values of one head that are already in the cache.
struct Past {
  const Input* keys;  // the lane's piece of the first row
  int stride, to_values;
  const int* cache_indirection;
  int start, count, capacity;

  // Each lane has the row of one key.
  __device__ int rows_of(int first) const {
    const int index = first + threadIdx.x % CHUNK;
    return APPENDS ? cache_indirection[min(index, capacity - 1)] : 0;
  }

  // Past the last come zeros: a weight of 0 would not cancel a NaN.
  __device__ void fetch(Chunk& chunk, int first, int rows) const {
    const unsigned piece = threadIdx.x % PIECES;
#pragma unroll
    for (int i = 0; i < CHUNK; i += 32 / PIECES) {
      const int key = i + threadIdx.x % 32 / PIECES;
      const int row = APPENDS ? __shfl_sync(ALL_LANES, rows, key) : start + first + key;
      const bool exists = first + key < count;
      const Input* from = keys + (long long)(exists ? row : 0) * stride;
      copy(&chunk[key][piece], from, 16 * exists);
      copy(&chunk[key][PIECES + piece], from + to_values, 16 * exists);
    }
  }
};

// Of a warp's keys so far.
struct Softmax {
  float maxima[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, context[HEAD_SIZE / 16][4] = {};

  __device__ void add(const Chunk& chunk, const unsigned (&queries)[HEAD_SIZE / 16][2], float2 bias) {
    const unsigned lane = threadIdx.x % 32;
    float scores[4] = {bias.x * UNSCALE, bias.x * UNSCALE, bias.y * UNSCALE, bias.y * UNSCALE};
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 16; i++) multiply(load_matrices(&chunk[lane % 16][2 * i + lane / 16]), queries[i], scores);
#pragma unroll
    for (float& score : scores) score *= SCALE;
#pragma unroll
    for (int t = 0; t < 2; t++) {
      float maximum = fmaxf(maxima[t], fmaxf(scores[t], scores[t + 2]));
      for (int bit = 4; bit < 32; bit *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, bit));
      const float decay = __expf(maxima[t] - maximum);
      scores[t] = __expf(scores[t] - maximum), scores[t + 2] = __expf(scores[t + 2] - maximum);
      maxima[t] = maximum, totals[t] = totals[t] * decay + scores[t] + scores[t + 2];
#pragma unroll
      for (auto& sums : context) sums[t] *= decay, sums[t + 2] *= decay;
    }
    const unsigned weights[] = {transposed(Pair::of(scores[0], scores[1])), transposed(Pair::of(scores[2], scores[3]))};
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 16; i++) {
      multiply(load_matrices<true>(&chunk[lane / 16 * 8 + lane % 8][PIECES + 2 * i + lane / 8 % 2]), weights, context[i]);
    }
  }

  __device__ void publish(Share& share) const {
    const unsigned group = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
#pragma unroll
    for (int t = 0; t < 2; t++) {
      share.maxima[2 * part + t] = maxima[t], share.totals[2 * part + t] = add_lanes<0b11100>(totals[t]);
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 8; i++) share.context[2 * part + t][8 * i + group] = context[i / 2][i % 2 * 2 + t];
    }
  }
};

// Two values of a query's context, from all the warps' shares.
__device__ Pair merged(int query, int column) {
  float maximum = NO_SCORE, total = 0, first = 0, second = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) maximum = fmaxf(maximum, shares[warp].maxima[query]);
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) {
    const float weight = __expf(shares[warp].maxima[query] - maximum), *context = shares[warp].context[query] + column;
    total += weight * shares[warp].totals[query], first += weight * context[0], second += weight * context[1];
  }
  const float inverse = total == 0 ? 0 : __fdividef(1, total);
  return Pair::of(first * inverse, second * inverse);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
decode_attention(const Input* queries, long long queries_stride, Input* kv_cache, long long kv_cache_stride,
                 const Input* new_kv, long long new_kv_stride, Input* out, long long out_stride, const float* bias,
                 long long bias_stride, const int* state, const int* cache_indirection, int capacity, int beams, int heads) {
  release_next();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = lane / 4;
  const int head = blockIdx.x % heads;
  const int slot = blockIdx.x / heads * beams + blockIdx.y * QUERIES, sharers = min(beams - int(blockIdx.y) * QUERIES, QUERIES);
  const int key_column = head * HEAD_SIZE + lane % PIECES * 8, to_values = heads * HEAD_SIZE;
  const int column = key_column + lane / PIECES * to_values, reach = bias_stride / 2;
  state += slot * FIELDS;
  const int position = state[POSITION], cached = APPENDS ? position : state[SOURCE_LENGTH];
  cache_indirection += (size_t)slot * capacity;
  const Past past{kv_cache + key_column, int(kv_cache_stride), to_values, cache_indirection, state[SOURCE_START], cached, capacity};
  const int count = state[DONE] ? 0 : cached + APPENDS;
  auto first_of = [&](int turn) { return (turn * WARPS + warp) * CHUNK; };
  auto fetch = [&](int turn, int rows) {
    if (first_of(turn) < count) past.fetch(shares[warp].ring[turn % DEPTH], first_of(turn), rows);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  auto bias_of = [&](int index) {
    return index >= count ? -INFINITE : HAS_BIAS ? bias[head * bias_stride + reach + min(max(position - index, 0), reach)] : 0;
  };

  // The first chunks are on their way while the query is still being computed.
  int rows[DEPTH];
#pragma unroll
  for (int turn = 0; turn < DEPTH; turn++) rows[turn] = past.rows_of(first_of(turn));
#pragma unroll
  for (int turn = 0; turn < DEPTH; turn++) fetch(turn, rows[turn]);
  const bool has_newest = APPENDS && count > 0 && position / CHUNK % WARPS == warp && lane < WIDTH;
  const int newest_row = has_newest ? cache_indirection[position] : 0;
  float2 biases = {bias_of(first_of(0) + group), bias_of(first_of(0) + group + 8)};
  await_previous();

  unsigned own[HEAD_SIZE / 16][2];
  const auto* query = reinterpret_cast<const unsigned*>(queries + (slot + min(group, sharers - 1)) * queries_stride + head * HEAD_SIZE);
#pragma unroll
  for (int i = 0; i < HEAD_SIZE / 8; i++) own[i / 2][i % 2] = query[4 * i + lane % 4];
  const uint4 newest = has_newest ? *reinterpret_cast<const uint4*>(new_kv + slot * new_kv_stride + column) : uint4{};

  Softmax softmax;
#pragma unroll 1
  for (int turn = 0; first_of(turn) < count; turn++) {
    const int later_rows = past.rows_of(first_of(turn + DEPTH));
    const float2 next_biases = {bias_of(first_of(turn + 1) + group), bias_of(first_of(turn + 1) + group + 8)};
    Chunk& chunk = shares[warp].ring[turn % DEPTH];
    asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
    __syncwarp();
    if (has_newest && position - first_of(turn) < CHUNK) chunk[position % CHUNK][lane] = newest;
    __syncwarp();
    softmax.add(chunk, own, biases);
    __syncwarp();
    fetch(turn + DEPTH, later_rows);
    biases = next_biases;
  }
  if (has_newest) *reinterpret_cast<uint4*>(kv_cache + newest_row * kv_cache_stride + column) = newest;

  softmax.publish(shares[warp]);
  __syncthreads();
  for (int index = 2 * threadIdx.x; index < sharers * HEAD_SIZE; index += 64 * WARPS) {
    const int beam = index / HEAD_SIZE, own_column = index % HEAD_SIZE;
    *reinterpret_cast<Pair*>(out + (slot + beam) * out_stride + head * HEAD_SIZE + own_column) = merged(beam, own_column);
  }
}
