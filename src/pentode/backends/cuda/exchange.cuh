// A flag-in-data exchange of rows among a persistent kernel's thread blocks, with no barrier and no fence.
//
// Every word is written once in a launch, and until then holds a NaN that no arithmetic makes. So a reader polls the
// data itself, and has it one trip through L2 after it is written. Launches alternate between two buffers, and whoever
// writes a word also empties its twin for the next launch. Compiled with TOKENS and Element defined.

struct Exchange {
  static constexpr unsigned EMPTY = 0xFFFFFFFFu;
  static constexpr int QUAD_STRIDE = sizeof(Element) == 4 ? 4 : 16 * TOKENS;  // among sixteen floats
  static constexpr int PATIENCE = 1 << 25;  // polls, which take some ten seconds. Then an error beats a hung card.

  Element* elements;
  int to_twin, tokens;  // at most TOKENS

  // Tokens are interleaved by slices.
  __device__ Element* place(int token, int column) const {
    return elements + (column / 64u * TOKENS + token) * 64 + column % 64u;
  }

  // Within a value that starts at a slice. A wide one, of floats among 16-bit elements, has two columns for each. Its
  // quads are transposed, so that the four lanes which read a token's slice ask for whole sectors.
  template <class T> __device__ T* place(int token, int start, unsigned column) const {
    if constexpr (sizeof(T) == sizeof(Element)) return place(token, start + column);
    else {
      const unsigned slice = column / 64, part = column / 16 % 4, quad = column / 4 % 4;
      return reinterpret_cast<T*>(elements + start * TOKENS) + (4 * slice + quad) * QUAD_STRIDE + 16 * token + 4 * part;
    }
  }

  template <class T, int N> __device__ void send(T* to, const float (&values)[N]) const {
    constexpr int WORDS = N * sizeof(T) / 4;
    unsigned words[WORDS], empty[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      if constexpr (WORDS < N) words[i] = bfloat16_pair(values[2 * i], values[2 * i + 1]);
      else words[i] = min(__float_as_uint(values[i]), EMPTY - 1);
      empty[i] = EMPTY;
    }
    write(to, words), write(reinterpret_cast<Element*>(to) + to_twin, empty);
  }

  // A run of elements from each place. Two warps of a thread block must not poll one line: they would be serialized.
  template <class T, class Run, int N> __device__ void receive(T* const (&places)[N], Run (&runs)[N]) const {
    constexpr int QUADS = sizeof(Run) / 16;
    uint4* const got = reinterpret_cast<uint4*>(runs);
    unsigned largest, polls = 0;
    do {
#pragma unroll
      for (int i = 0; i < N * QUADS; i++) {
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got[i].x), "=r"(got[i].y), "=r"(got[i].z), "=r"(got[i].w)
                     : "l"(reinterpret_cast<const uint4*>(places[i / QUADS]) + i % QUADS) : "memory");
      }
      largest = 0;
#pragma unroll
      for (int i = 0; i < N * QUADS; i++) largest = max(largest, max(max(got[i].x, got[i].y), max(got[i].z, got[i].w)));
      if (++polls == PATIENCE) __trap();
    } while (largest == EMPTY);
  }

  // One or four floats, which may not have come. Nothing waits for them before `await`.
  template <int N> static __device__ void peek(const float* from, float (&x)[N]) {
    if constexpr (N == 1) asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(x[0]) : "l"(from) : "memory");
    else {
      asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "l"(from) : "memory");
    }
  }

  template <int N> static __device__ void await(const float* from, float (&x)[N]) {
    for (unsigned polls = 0;; peek(from, x)) {
      unsigned largest = 0;
#pragma unroll
      for (float value : x) largest = max(largest, __float_as_uint(value));
      if (largest != EMPTY) return;
      if (++polls == PATIENCE) __trap();
    }
  }

  template <int N> static __device__ void write(void* to, const unsigned (&words)[N]) {
    if constexpr (N == 1) asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(words[0]));
    if constexpr (N == 2) asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
    if constexpr (N == 4) {
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
                   ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
  }
};
