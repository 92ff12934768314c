// The arguments of the ops in recurrent.py.
#pragma once

#include "kernels.h"

namespace awq {

struct Sequences {
  int64_t count;
  const int32_t *read_slots, *write_slots, *query_start_loc;
};

struct Convolution {
  Sequences seqs;
  int64_t channels, taps;
  Floats x, weight, bias, states, result;
  bool silu;
};

struct DeltaRule {
  Sequences seqs;
  int64_t heads, key_heads, key_dim, value_dim, decay_rows, decay_columns;
  Floats query, key, value, log_decay, beta, result;
  float* states;
  bool l2_norm;
  float scale;
};

void convolve(const Convolution& job);
void apply_delta_rule(const DeltaRule& job);

}  // namespace awq
