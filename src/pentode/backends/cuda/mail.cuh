// How the thread blocks of a persistent kernel hand each other float32 rows, with no barrier and no fence.
//
// Every word is written once in a launch, and its last bit is that launch's stamp, which alternates. So a reader polls
// the data itself, and has it one trip through L2 after it is written. Compiled with TOKENS defined.

struct Mail {
  static constexpr int PATIENCE = 1 << 25;  // polls, which take some ten seconds. Then an error beats a hung card.

  unsigned* words;
  unsigned stamp;

  // Tokens take turns by cache lines.
  __device__ unsigned* place(int token, int column) const {
    return words + (column / 32u * TOKENS + token) * 32 + column % 32u;
  }

  __device__ void send(unsigned* to, float value) const {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(__float_as_uint(value) & ~1u | stamp));
  }

  // Four values from each place. Two warps of a thread block must not poll one line: they would take turns.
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
      for (int i = 0; i < 4 * N; i++) stale |= got[i / 4][i % 4] ^ stamp;
      if (++polls == PATIENCE) __trap();
    } while (stale & 1);
#pragma unroll
    for (int i = 0; i < 4 * N; i++) values[i / 4][i % 4] = __uint_as_float(got[i / 4][i % 4] & ~1u);
  }
};
