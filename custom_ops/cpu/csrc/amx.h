// Intel's matrix instructions. They multiply bytes, so a 16-bit input takes two rows of a matrix: its low and its high plane.
//
// They are written in assembly because GCC's intrinsics do not tell the optimiser which memory they read.
#pragma once

#include "planes.h"

#if defined(AWQ_AMX)

namespace awq {

constexpr int kAmxRows = 8, kAmxDepth = 64;  // of inputs, in one instruction

// The registers. Inputs are [2 * rows, depth] bytes, weights [depth / 4, kLanes, 4] bytes, and sums [2 * rows, kLanes].
constexpr int kAmxSums = 0, kAmxInputs = 2, kAmxWeights = 4;

// Gives this thread's registers their shapes, for as long as it lives.
class Amx {
 public:
  Amx(int64_t rows, int64_t depth) {
    struct {
      uint8_t palette = 1, reserved[15]{};
      uint16_t bytes[16]{};
      uint8_t rows[16]{};
    } shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.bytes[i] = i >= kAmxInputs && i < kAmxWeights ? depth : sizeof(Words);
      shapes.rows[i] = i >= kAmxWeights ? depth / 4 : 2 * std::min<int64_t>(rows, kAmxRows);
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Amx() { asm volatile("tilerelease"); }
};

template <int To>
AWQ_INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(To));
}

template <int To>
AWQ_INLINE void amx_load(const void* rows) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(To), "r"(rows), "r"(sizeof(Words)) : "memory");
}

// For rows that should push nothing else out of the first-level cache.
template <int To>
AWQ_INLINE void amx_stream(const void* rows) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"i"(To), "r"(rows), "r"(sizeof(Words)) : "memory");
}

template <int From>
AWQ_INLINE void amx_store(void* rows) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(From), "r"(rows), "r"(sizeof(Words)) : "memory");
}

template <int Sums, int Inputs, int Weights>
AWQ_INLINE void amx_add_products() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace awq

#endif
