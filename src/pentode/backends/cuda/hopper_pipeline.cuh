// A tiled matmul on Hopper: TMA fills the ring, and wgmma multiplies while the next weights are being decoded.
//
// The thread blocks of a cluster have the same tokens, which are multicast: L2 could not serve each by itself.

#include "ring.cuh"

constexpr bool MULTIPLIES_LATE = true;
constexpr int FILL_ARRIVALS = 1;

struct alignas(64) Operand { char tensor_map[128]; };

__device__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Past the edges TMA brings zeros.
struct Copier {
  const Operand &x, &codes;
  const long long x_stride;
  const int tokens, n;

  __device__ void fetch_codes(const Fetch& fetch) const {
    const unsigned full = address_of(&ring->full[fetch.slot]);
    const unsigned bytes = min(TOKENS, tokens) * STAGE_K * sizeof(Input) + sizeof(Stage::codes);
    if (threadIdx.x % 32) return;
    asm volatile("prefetch.tensormap [%0];" ::"l"(&x));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full), "r"(bytes) : "memory");
    copy<1>(ring->stages[fetch.slot].codes, codes, fetch.column / 8 * LOW_BITS, fetch.first_n, full);
  }

  __device__ void fetch_inputs(const Fetch& fetch) const {
#pragma unroll
    for (int i = 0, column = fetch.column; i < STAGE_K / 64; i++, column += 64) {
      if (threadIdx.x % 32 || column / 64 % CLUSTER != blockIdx.x % CLUSTER) continue;
      copy<CLUSTER>(ring->stages[fetch.slot].x[i], x, 2 * column, fetch.first_token, address_of(&ring->full[fetch.slot]));
    }
  }

  template <int TAKERS> static __device__ void copy(void* to, const Operand& from, int byte, int row, unsigned full) {
#define TMA_LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if (TAKERS == 1) {
      asm volatile(TMA_LOAD " [%0], [%1, {%2, %3}], [%4];"
                   ::"r"(address_of(to)), "l"(&from), "r"(byte), "r"(row), "r"(full) : "memory");
    } else {
      asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                   ::"r"(address_of(to)), "l"(&from), "r"(byte), "r"(row), "r"(full), "h"(short((1 << TAKERS) - 1)) : "memory");
    }
  }
};

// One lane tells each thread block of the cluster.
__device__ void release(Barrier& empty) {
  const unsigned lane = threadIdx.x % 32;
  if (CLUSTER == 1 && lane == 0) empty.arrive();
  if (CLUSTER > 1 && lane < CLUSTER) {
    asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                 ::"r"(address_of(&empty)), "r"(lane) : "memory");
  }
}

// A thread starts with 168 registers, which would not hold the largest tile's sums.
template <bool IS_PRODUCER> __device__ void share_out_registers() {
  if constexpr (SUMS > 64 && IS_PRODUCER) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  if constexpr (SUMS > 64 && !IS_PRODUCER) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
}

// It returns once the call before has finished.
__device__ void multiply_slice(const Fragment (&weights)[4], const void* x, float (&sums)[SUMS]) {
  // Where x lies, in units of 16 bytes: eight rows take 64, and are swizzled over 128 bytes.
  const unsigned start = address_of(x) % (1 << 18) / 16 + (1 << 16);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4; i++) WGMMA(weights[i].at, start + 2 * i | 64ull << 32 | 1ull << 62);
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ void await_sums(float (&sums)[SUMS]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // so that none is read before the wait
}
