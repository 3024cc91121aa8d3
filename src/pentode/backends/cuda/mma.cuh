// 16-bit operands of the tensor cores. A warp is 8 groups of 4 parts.
//
// Compiled with Input (an element type) and INPUT_PTX (PTX's name for it).

#include "common.cuh"

__device__ unsigned short half_of(unsigned word, int half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

// Two inputs in a register, and arithmetic on both.
struct Pair {
  unsigned bits;

  static __device__ Pair of(float low, float high) {
    Pair pair;
    asm("cvt.rn." INPUT_PTX "x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));
    return pair;
  }

  __device__ Pair fma(Pair factor, Pair term) const {
    Pair result;
    asm("fma.rn." INPUT_PTX "x2 %0, %1, %2, %3;" : "=r"(result.bits) : "r"(bits), "r"(factor.bits), "r"(term.bits));
    return result;
  }

  // Ampere has no plain multiply of bfloat16.
  __device__ Pair operator*(Pair factor) const { return fma(factor, Pair{0x80008000}); }

  __device__ Pair twice(int half) const {
    Pair pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair.bits) : "h"(half_of(bits, half)));
    return pair;
  }
};

// Four 8 x 8 matrices, of each of which a lane has pair `part` of row `group`. As a left operand of 16 x 16, they are the
// top left, the bottom left, the top right and the bottom right.
struct Fragment { unsigned at[4]; };

// Each lane gives one row, and each eight lanes one matrix.
template <bool TRANSPOSES = false> __device__ Fragment load_matrices(const void* row) {
#define LOAD_MATRICES(SUFFIX)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" SUFFIX ".shared.b16 {%0,%1,%2,%3}, [%4];"        \
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(address_of(row)) : "memory")
  Fragment x;
  if (TRANSPOSES) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
  return x;
}

__device__ unsigned transposed(Pair matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix.bits));
  return matrix.bits;
}

// Times 8 columns, of which a lane has two pairs of column `group`. sums[2 * half + t] belongs to row group + 8 * half
// and column 2 * part + t.
__device__ void multiply(const Fragment& left, const unsigned* right, float* sums) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." INPUT_PTX "." INPUT_PTX ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right[0]), "r"(right[1]));
}
