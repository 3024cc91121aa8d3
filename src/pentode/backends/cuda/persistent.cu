// A decoder's layers for up to eight slots, as one kernel with a thread block on every SM.
//
// A kernel for each step would spend most of its time starting and ending. Here a thread block that has done its share
// of a step loads its weights for the next, and then polls for that step's input.
//
// Compiled with these defined: TOKENS, Element, BLOCKS, SPARE_BLOCKS, STAGE_BYTES, KINDS (a struct of constants for each
// kind of step), CASES (which call `multiply` or `attend` with them), LAST_KIND, and the columns of the slots' state.

#include "persistent.cuh"
#include "persistent_attention.cuh"
#if TOKENS <= 2
#include "persistent_gemv.cuh"
#else
#include "persistent_matmul.cuh"
#endif

KINDS

// Asked anew at each step, or the compiler would work out every kind's addresses before the loop, and spill them.
__device__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < THREADS);
  return index;
}

// The residual stream enters at the exchange's first column. LAST_KIND is one of the matmuls that add to it.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
persistent(const uint4* table, int count, Element* elements, int buffer_elements, unsigned* launches, int tokens,
           const float* entering, long long entering_stride, float* leaving, long long leaving_stride, const int* state,
           const int* cache_indirection, int capacity) {
  extern __shared__ uint4 stages[][STAGE_BYTES / 16];  // two, and then the table
  const bool is_odd = launches[blockIdx.x] & 1;
  const Exchange exchange{elements + is_odd * buffer_elements, is_odd ? -buffer_elements : buffer_elements, tokens};
  const Slots slots{state, cache_indirection, capacity};
  const Share<LAST_KIND> own{threadIdx.x, unsigned(tokens)};
  float* const kept = own.sends ? leaving + own.token * leaving_stride + own.column : nullptr;
  float residual[RUN] = {};
#pragma unroll
  for (int i = 0; i < RUN; i++) residual[i] = kept ? entering[own.token * entering_stride + own.column + i] : 0;
  for (int i = threadIdx.x; i < count * sizeof(Step) / 16; i += THREADS) stages[2][i] = table[i];
  if (kept) exchange.send(exchange.place<LAST_KIND::Output>(own.token, 0, own.column), residual);
  __syncthreads();
  if (threadIdx.x == 0) launches[blockIdx.x]++;

  for (int index = 0, taken = 0; index < count; index++) {
    const Context ctx{reinterpret_cast<const Step*>(stages[2])[index], exchange, stages[taken & 1], thread_index()};
    switch (ctx.step.kind) { CASES }
  }
  release_next();
#pragma unroll
  for (int i = 0; i < RUN && kept; i++) kept[i] = residual[i];
}
