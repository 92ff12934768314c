// A hash at the speed of memory, to notice weights that have changed. It is not meant to resist an attacker.
#include "simd.h"

namespace awq {

uint64_t checksum(const char* bytes, int64_t count) {
  typedef uint64_t State __attribute__((vector_size(sizeof(Vec))));
  constexpr int kStreams = 4;
  const int64_t length = count / (kStreams * sizeof(State)) * sizeof(State);
  State states[kStreams] = {};
  for (int64_t at = 0; at < length; at += sizeof(State)) {
    AWQ_UNROLL for (int s = 0; s < kStreams; ++s) {  // each step can be undone, so no single change is lost
      prefetch_stream(bytes + s * length + at);
      const State mixed = states[s] ^ states[s] >> 29;
      states[s] = mixed + (mixed << 11) + read<State>(bytes + s * length + at);
    }
  }
  uint64_t sum = count;
  for (const State& state : states)
    for (size_t lane = 0; lane < sizeof(State) / 8; ++lane) sum = scramble(sum + state[lane]);
  for (int64_t at = kStreams * length; at < count; ++at) sum = scramble(sum + uint8_t(bytes[at]));
  return sum;
}

}  // namespace awq
