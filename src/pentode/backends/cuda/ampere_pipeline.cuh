// A tiled matmul on any card from Ampere on: cp.async fills the ring, and each warp multiplies by itself.

#include "ring.cuh"

constexpr bool MULTIPLIES_LATE = false;
constexpr int FILL_ARRIVALS = 32;

using Operand = const char*;

__device__ void publish_barriers() { __syncthreads(); }

struct Copier {
  const Operand x, codes;
  const long long x_stride;
  const int tokens, n;

  __device__ void fetch_codes(const Fetch& fetch) const {
    copy_box<TILE_N, ROW_BYTES, LOW_BITS>(ring->stages[fetch.slot].codes, codes, BLOCKS * 4 * LOW_BITS, fetch.first_n, n, fetch.column);
  }

  // The barrier hears of it once the codes too have come.
  __device__ void fetch_inputs(const Fetch& fetch) const {
#pragma unroll
    for (int i = 0; i < STAGE_K / 64; i++) {
      copy_box<TOKENS, 128, 16>(ring->stages[fetch.slot].x[i], x, 2 * x_stride, fetch.first_token, tokens, fetch.column + 64 * i);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_of(&ring->full[fetch.slot])) : "memory");
  }

  // Columns past the last are zeros. Rows past the last are left out, since their sums are never stored.
  template <int ROWS, int BYTES, int ELEMENT_BITS>
  static __device__ void copy_box(void* to, Operand from, long long row_bytes, int first_row, int rows, int column) {
    constexpr unsigned WIDTH = BYTES / 16, AT_ONCE = 32 / WIDTH;
    const unsigned lane = threadIdx.x % 32, byte = column / 8 * ELEMENT_BITS + lane % WIDTH * 16;
    const bool exists = byte < BLOCKS * 4 * ELEMENT_BITS;
    const int height = rows - first_row - lane / WIDTH;
    const char* source = from + (first_row + lane / WIDTH) * row_bytes + (exists ? byte : 0);
#pragma unroll
    for (int down = 0; down < ROWS; down += AT_ONCE, source += AT_ONCE * row_bytes) {
      uint4* const piece = static_cast<uint4*>(to) + down / 8 * 8 * WIDTH + swizzled<BYTES>(down % 8 + lane / WIDTH, lane % WIDTH);
      if (down < height) copy(piece, source, 16 * exists);
    }
  }
};

__device__ void release(Barrier& empty) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) empty.arrive();
}

template <bool IS_PRODUCER> __device__ void share_out_registers() {}

__device__ void multiply_slice(const Fragment (&weights)[4], const void* x, float (&sums)[SUMS]) {
  const unsigned lane = threadIdx.x % 32, token = lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint4* pieces = static_cast<const uint4*>(x) + swizzled<128>(token, 2 * i + lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < TOKENS; first += 16) {
      const Fragment inputs = load_matrices(pieces + first * 8);
      multiply(weights[i], inputs.at, sums + first / 2);
      multiply(weights[i], inputs.at + 2, sums + first / 2 + 4);
    }
  }
}

__device__ void await_sums(float (&)[SUMS]) {}
