// Sums of products of 16-bit integers, for R rows of inputs against V vectors of outputs. A lane holds a pair of weights.
#pragma once

#include "simd.h"

namespace awq {

// Winograd's inner product: a*x + b*y = (a + y) * (b + x) - a*b - x*y, where the last two are known for each column and
// each row. It trades half the multiplications for additions, for which AMD's cores have two more units and Intel's none.
// Only some of the columns take it, which keeps all four units busy.
#if defined(__AVX512VNNI__) && defined(AWQ_AMD)
constexpr bool kHasWinograd = true;
#else
constexpr bool kHasWinograd = false;
#endif

AWQ_INLINE Words spread_pair(const int16_t* pair) { return Words{} + read<uint32_t>(pair); }

// Adds each lane's two products of 16-bit integers. A sum may wrap around: only the final one has to fit.
AWQ_INLINE Words add_pairs(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  // Given the intrinsic, GCC keeps each sum twice, once in each vector type, and runs out of registers.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVXVNNI__)
  return (Words)_mm256_dpwssd_avx_epi32((Raw)sums, (Raw)a, (Raw)b);
#elif defined(__AVX2__)
  sums += (Words)AWQ_X86(madd_epi16)((Raw)a, (Raw)b);
  AWQ_KEEP_ORDER(sums);
  return sums;
#else
  return sums + Words(Ints(a << 16) >> 16) * Words(Ints(b << 16) >> 16) + Words(Ints(a) >> 16) * Words(Ints(b) >> 16);
#endif
}

// Adds two inputs of each row. The rows are `stride` apart.
template <int R, int V>
AWQ_INLINE void add_two(Words (&dots)[R][V], const Words* pairs, const int16_t* inputs, int stride) {
  Words weights[V];
  AWQ_UNROLL for (int v = 0; v < V; ++v) weights[v] = pairs[v];
  AWQ_UNROLL for (int r = 0; r < R; ++r) {
    const Words x = spread_pair(inputs + r * stride);
    AWQ_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = add_pairs(dots[r][v], weights[v], x);
  }
}

// Adds four, times the pairs `a` and `b`. The first W vectors go Winograd's way, and a*b and x*y are left in their sums.
template <int W, int R, int V>
AWQ_INLINE void add_four(Words (&dots)[R][V], const Words (&a)[V], const Words (&b)[V], const int16_t* inputs, int stride) {
  AWQ_UNROLL for (int r = 0; r < R; ++r, inputs += stride) {
    const Words x = spread_pair(inputs), y = spread_pair(inputs + 2);
    AWQ_UNROLL for (int v = W; v < V; ++v) dots[r][v] = add_pairs(dots[r][v], a[v], x);
#if defined(__AVX2__)
    if constexpr (W > 0) {
      AWQ_UNROLL for (int v = 0; v < W; ++v) {
        Words first, second;  // in one statement, so that the compiler keeps no more of these than two
        asm("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
            : "+v"(dots[r][v]), "=&v"(first), "=&v"(second) : "v"(a[v]), "v"(b[v]), "v"(x), "v"(y));
      }
    }
#endif
    AWQ_UNROLL for (int v = W; v < V; ++v) dots[r][v] = add_pairs(dots[r][v], b[v], y);
  }
}

}  // namespace awq
