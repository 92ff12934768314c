// ARM's products of bytes. A 16-bit input takes part as its low and its high plane.
#pragma once

#include "planes.h"

#if defined(AWQ_DOTPROD)

namespace awq {

// Adds to each lane the products of its four codes with the four inputs in word `Word` of `inputs`.
template <int Word>
AWQ_INLINE Words add_dots(Words sums, Words codes, Words inputs) {
  return (Words)vdotq_laneq_s32((Ints)sums, (int8x16_t)codes, (int8x16_t)inputs, Word);
}

constexpr int kStepWords = 2, kStepInputs = 8 * kStepWords;

// One row's inputs for two words of codes. Each vector has the low bytes of eight inputs, then their high bytes.
struct StepInputs {
  Words even, odd;
};

AWQ_INLINE Words low_nibbles(Words words) { return words & 0x0F0F0F0F; }
AWQ_INLINE Words high_nibbles(Words words) { return (Words)vshrq_n_u8((uint8x16_t)words, 4); }

#if defined(AWQ_I8MM)
// smmla multiplies two rows of eight bytes by two columns. The rows are the planes, so it takes both at once.
struct StepSums {
  Ints halves[2];  // each for two outputs: the sums of the low plane, then those of the high one

  AWQ_INLINE Words joined() const {
    const uint64x2_t first = (uint64x2_t)halves[0], second = (uint64x2_t)halves[1];
    return Planes{(Words)vzip1q_u64(first, second), (Words)vzip2q_u64(first, second)}.joined();
  }
};

// Two words for each of four outputs.
class StepCodes {
 public:
  AWQ_INLINE StepCodes(Words first, Words second) : halves_{vzip1q_u32(first, second), vzip2q_u32(first, second)} {}

  AWQ_INLINE void add_to(StepSums& sums, const StepInputs& x) const {
    AWQ_UNROLL for (int half = 0; half < 2; ++half) {
      sums.halves[half] = vmmlaq_s32(sums.halves[half], (int8x16_t)x.even, (int8x16_t)low_nibbles(halves_[half]));
      sums.halves[half] = vmmlaq_s32(sums.halves[half], (int8x16_t)x.odd, (int8x16_t)high_nibbles(halves_[half]));
    }
  }

 private:
  Words halves_[2];
};
#else
using StepSums = Planes;

// Two words for each of four outputs.
class StepCodes {
 public:
  AWQ_INLINE StepCodes(Words first, Words second) : first_(first), second_(second) {}

  AWQ_INLINE void add_to(StepSums& sums, const StepInputs& x) const {
    add_plane<0>(sums.low, x);
    add_plane<2>(sums.high, x);
  }

 private:
  template <int Word>
  AWQ_INLINE void add_plane(Words& sums, const StepInputs& x) const {
    sums = add_dots<Word>(sums, low_nibbles(first_), x.even);
    sums = add_dots<Word>(sums, high_nibbles(first_), x.odd);
    sums = add_dots<Word + 1>(sums, low_nibbles(second_), x.even);
    sums = add_dots<Word + 1>(sums, high_nibbles(second_), x.odd);
  }

  Words first_, second_;
};
#endif

}  // namespace awq

#endif
