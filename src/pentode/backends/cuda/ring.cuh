// The ring of stages in shared memory, through which producer warps pass a tiled matmul's operands to its consumers.
// A thread block numbers the stages of all its work in turn, so the ring runs on from one tile to the next.

#pragma once

constexpr int STAGE_BLOCKS = STAGE_K / 32, ROW_BYTES = STAGE_K * LOW_BITS / 8;

// The 16-byte pieces of each row are swizzled as TMA does it, so that neighbouring rows' lie in different banks.
struct alignas(1024) Stage {
  Input x[STAGE_K / 64][TOKENS][64];
  char codes[TILE_N][ROW_BYTES];
};

template <int BYTES> __device__ unsigned swizzled(unsigned row, unsigned piece) {
  return row * (BYTES / 16) + (piece ^ row * BYTES / 128 % (BYTES / 16));
}

// The rest of a stage's weights, for each pair of rows and each block.
struct alignas(16) Headers {
  Mapping mappings[TILE_N / 2][STAGE_BLOCKS];
  Highs highs[HIGH_BITS ? TILE_N / 2 : 1][2][STAGE_BLOCKS];
};

struct Barrier {
  unsigned long long state;

  __device__ void expect(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals));
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory"); }

  // Until it has completed for that lap of the ring.
  __device__ void wait(unsigned lap) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(address_of(this)), "r"(lap % 2) : "memory");
  }
};

struct Ring {
  Stage stages[STAGES];
  Headers headers[STAGES];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Ring) <= SHARED_BYTES);

extern __shared__ __align__(1024) Ring ring[];

// What fills one stage.
struct Fetch { unsigned slot; int first_n, first_token, column; };
