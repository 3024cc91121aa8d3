// A flag-in-data exchange of float32 rows among a persistent kernel's thread blocks, with no barrier and no fence.
//
// Every word is written once in a launch, and its last bit is that launch's epoch bit, which flips. So a reader polls
// the data itself, and has it one trip through L2 after it is written. Compiled with TOKENS defined.

struct Exchange {
  static constexpr int PATIENCE = 1 << 25;  // polls, which take some ten seconds. Then an error beats a hung card.

  unsigned* words;
  unsigned epoch;

  // Tokens are interleaved by cache lines.
  __device__ unsigned* place(int token, int column) const {
    return words + (column / 32u * TOKENS + token) * 32 + column % 32u;
  }

  __device__ void send(unsigned* to, float value) const {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(__float_as_uint(value) & ~1u | epoch));
  }

  // Four values from each place. Two warps of a thread block must not poll one line: their polls would be serialized.
  template <int N> __device__ void receive(unsigned* const (&places)[N], float (&values)[N][4]) const {
    unsigned got[N][4], stale, polls = 0;
    do {
#pragma unroll
      for (int i = 0; i < N; i++) {
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got[i][0]), "=r"(got[i][1]), "=r"(got[i][2]), "=r"(got[i][3]) : "l"(places[i]) : "memory");
      }
      stale = 0;
#pragma unroll
      for (int i = 0; i < 4 * N; i++) stale |= got[i / 4][i % 4] ^ epoch;
      if (++polls == PATIENCE) __trap();
    } while (stale & 1);
#pragma unroll
    for (int i = 0; i < 4 * N; i++) values[i / 4][i % 4] = __uint_as_float(got[i / 4][i % 4] & ~1u);
  }
};
