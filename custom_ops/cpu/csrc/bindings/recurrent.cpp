// Bindings of the recurrent layers.
#include <algorithm>

#include "bindings/arguments.h"
#include "recurrent.h"

namespace awq {
namespace {

Sequences sequences(Arguments& args, const Tensor& states, const Tensor& read_slots, const Tensor& write_slots,
                    const Tensor& query_start_loc, int64_t tokens) {
  TORCH_CHECK(states.is_contiguous(), "the states must be contiguous");
  const int64_t count = read_slots.size(0);
  const int32_t* sources = args.values<int32_t>(read_slots, {count}, "read_slots");
  const int32_t* targets = args.values<int32_t>(write_slots, {tokens}, "write_slots");
  const int32_t* starts = args.values<int32_t>(query_start_loc, {count + 1}, "query_start_loc");
  check_indices(sources, count, states.size(0), "slot");
  check_indices(targets, tokens, states.size(0), "slot");
  TORCH_CHECK(starts[0] == 0 && starts[count] == tokens && std::is_sorted(starts, starts + count + 1),
              "query_start_loc does not cover the ", tokens, " tokens");
  return {count, sources, targets, starts};
}

Tensor causal_conv(const Tensor& x, const Tensor& weight, const Optional& bias, const Tensor& states,
                   const Tensor& read_slots, const Tensor& write_slots, const Tensor& query_start_loc, bool silu) {
  TORCH_CHECK(weight.dim() == 2 && weight.size(1) > 0, "the weight must be [channels, taps]");
  Arguments args;
  const int64_t tokens = x.size(0), channels = weight.size(0), taps = weight.size(1);
  Tensor out = empty(x.sizes(), x);
  convolve({sequences(args, states, read_slots, write_slots, query_start_loc, tokens), channels, taps,
            args.floats(x, {tokens, channels}, "the input"), args.floats(weight, weight.sizes(), "the weight"),
            args.maybe(bias, {channels}, "the bias"), args.floats(states, {states.size(0), taps, channels}, "the states"),
            strided(out), silu});
  return out;
}

Tensor gated_delta_rule(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& log_decay, const Optional& beta,
                        const Tensor& states, const Tensor& read_slots, const Tensor& write_slots, const Tensor& query_start_loc,
                        bool l2_norm, double scale) {
  TORCH_CHECK(key.dim() == 3 && value.dim() == 3 && log_decay.dim() == 4, "expected [tokens, heads, channels]");
  Arguments args;
  const int64_t tokens = value.size(0), heads = value.size(1), value_dim = value.size(2), key_heads = key.size(1), key_dim = key.size(2);
  const int64_t rows = log_decay.size(2) == 1 ? 1 : key_dim, columns = log_decay.size(3) == 1 ? 1 : value_dim;
  TORCH_CHECK(key_heads > 0 && heads % key_heads == 0, heads, " heads cannot share ", key_heads, " key heads");
  Tensor out = empty(value.sizes(), value);
  apply_delta_rule({sequences(args, states, read_slots, write_slots, query_start_loc, tokens),
                    heads, key_heads, key_dim, value_dim, rows, columns,
                    args.floats(query, {tokens, key_heads, key_dim}, "the query"), args.floats(key, query.sizes(), "the key"),
                    args.floats(value, value.sizes(), "the value"), args.floats(log_decay, {tokens, heads, rows, columns}, "the decay"),
                    args.maybe(beta, {tokens, heads}, "beta"), strided(out),
                    args.dense(states, {states.size(0), heads * key_dim * value_dim}, "the states").data_ptr<float>(), l2_norm, float(scale)});
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("causal_conv", &causal_conv);
  library.def("gated_delta_rule", &gated_delta_rule);
}

}  // namespace awq
