// 16-bit integers for instructions that multiply bytes.
#pragma once

#include "simd.h"

namespace awq {

// One row's inputs as two planes of signed bytes, which stand for low + 256 * high, or the sums of their products.
struct Planes {
  Words low, high;
  AWQ_INLINE Words joined() const { return low + (high << 8); }
};

}  // namespace awq
