// A decoder's layers for a slot or two, as one kernel with a thread block on every processor.
//
// A kernel for each step would spend most of its time starting and ending. Here a thread block that has done its share
// of a step loads its weights for the next, and then polls for that step's input.
//
// Compiled with these defined: TOKENS, STAGE_BYTES, KINDS (a struct of constants for each kind of step), CASES (which
// call `multiply` or `attend` with them), LAST_KIND, and the columns of the slots' state.

#include "turn.cuh"
#include "turn_attention.cuh"
#include "turn_product.cuh"

KINDS

// Asked anew at each step, or the compiler would work out every kind's addresses before the loop, and spill them.
__device__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < THREADS);
  return index;
}

// `rows` is the residual stream, which enters at the mail's first column.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
persistent(const uint4* table, int count, unsigned* words, unsigned* launches, float* rows, long long rows_stride,
           const int* state, const int* cache_indirection, int capacity) {
  extern __shared__ uint4 stages[][STAGE_BYTES / 16];  // two, and then the table
  const Mail mail{words, ~launches[blockIdx.x] & 1};
  const Slots slots{state, cache_indirection, capacity};
  const Share<LAST_KIND> own{threadIdx.x};
  float* const kept = own.sends ? rows + own.token * rows_stride + own.column : nullptr;
  float residual = kept ? *kept : 0;
  for (int i = threadIdx.x; i < count * sizeof(Step) / 16; i += THREADS) stages[2][i] = table[i];
  if (kept) mail.send(mail.place(own.token, own.column), residual);
  __syncthreads();
  if (threadIdx.x == 0) launches[blockIdx.x]++;

  for (int index = 0, turns = 0; index < count; index++) {
    const Turn turn{reinterpret_cast<const Step*>(stages[2])[index], mail, stages[turns & 1], thread_index()};
    switch (turn.step.kind) { CASES }
  }
  release_next();
  if (kept) *kept = residual;
}
