// Dot products along a row of weights, a piece of 16 bytes to a lane.
//
// A codec stages a row of K inputs in shared memory, four adjacent ones from each lane, in the form that suits its
// pieces. `operand` is the share of that row which meets one piece.

template <class T> struct Dense {
  static constexpr int VALUES = 8;

  using Piece = Eight<T>;
  struct Operand { float4 halves[2]; };

  static __device__ Piece fetch(const char* weights, int, int piece) {
    return load_once(reinterpret_cast<const Piece*>(weights) + piece);
  }

  template <int K> struct Row {
    float4 halves[2][K / VALUES];

    __device__ void stage(int quad, const float (&x)[4]) { halves[quad % 2][quad / 2] = {x[0], x[1], x[2], x[3]}; }
    __device__ Operand operand(int piece) const { return {halves[0][piece], halves[1][piece]}; }
  };

  static __device__ float dot(const Piece& piece, const Operand& x, float sum) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) sum += widen(piece.at[i]) * (&x.halves[i / 4].x)[i % 4];
    return sum;
  }
};

// Integer codes meet inputs that are rounded to 8-bit blocks. triton/planes.py has the weights' layout.
template <int BITS> struct Blocks {
  static constexpr int VALUES = 128 / BITS, PLANES = 8 / BITS;  // a byte's low nibble meets one plane, its high another

  struct Piece { uint4 codes; float16 scale; };
  struct Operand { uint4 codes[PLANES]; float scale; };

  static __device__ Piece fetch(const char* weights, int pieces, int piece) {
    const auto* codes = reinterpret_cast<const uint4*>(weights);
    return {load_once(codes + piece), reinterpret_cast<const float16*>(codes + pieces)[piece / (32 / VALUES)]};
  }

  template <int K> struct Row {
    uint4 codes[PLANES][K / VALUES];
    float scales[K / 32];

    __device__ void stage(int quad, const float (&x)[4]) {
      const Rounding rounding = Rounding::among<0b111>(x);
      const unsigned bytes = rounding.codes(x[0], x[1], x[2], x[3]);
      if constexpr (BITS == 8) {
        reinterpret_cast<unsigned*>(codes)[quad] = bytes;
      } else {
        reinterpret_cast<unsigned short*>(codes[0])[quad] = __byte_perm(bytes, 0, 0x20);
        reinterpret_cast<unsigned short*>(codes[1])[quad] = __byte_perm(bytes, 0, 0x31);
      }
      if (quad % 8 == 0) scales[quad / 8] = rounding.scale * (BITS == 8 ? 1 : 1.f / 16);
    }

    __device__ Operand operand(int piece) const {
      Operand x = {{codes[0][piece]}, scales[piece / (32 / VALUES)]};
      x.codes[PLANES - 1] = codes[PLANES - 1][piece];
      return x;
    }
  };

  static __device__ float dot(const Piece& piece, const Operand& x, float sum) {
    int total = ROUNDER_BITS;
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const unsigned packed = (&piece.codes.x)[word];
      const uint2 bytes = BITS == 8 ? uint2{packed} : signed_nibbles(packed);
#pragma unroll
      for (int plane = 0; plane < PLANES; plane++) {
        asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"((&bytes.x)[plane]), "r"((&x.codes[plane].x)[word]));
      }
    }
    return sum + (__int_as_float(total) - ROUNDER) * (widen(piece.scale) * x.scale);
  }
};
