// Bindings of the ops that turn logits into tokens.
#include <algorithm>

#include "bindings/arguments.h"

namespace awq {
namespace {

void penalize_logits(const Tensor& logits, const Tensor& token_ids, const Tensor& seq_lens, const Tensor& prompt_lens,
                     const Tensor& repetition_penalty, const Tensor& presence_penalty, const Tensor& frequency_penalty,
                     const Tensor& bias_ids, const Tensor& bias, const Tensor& bias_until) {
  TORCH_CHECK(logits.dim() == 2 && logits.is_cpu() && logits.is_contiguous(), "the logits must be contiguous [rows, vocabulary]");
  Arguments args;
  const int64_t rows = logits.size(0), vocab_size = logits.size(1), width = token_ids.size(-1), biases = bias.size(-1);
  const int64_t *tokens = args.values<int64_t>(token_ids, {rows, width}, "token_ids"), *lengths = args.values<int64_t>(seq_lens, {rows}, "seq_lens");
  const int64_t *ids = args.values<int64_t>(bias_ids, {rows, biases}, "bias_ids"), *until = args.values<int64_t>(bias_until, {rows, biases}, "bias_until");
  const int64_t* prompts = args.values<int64_t>(prompt_lens, {rows}, "prompt_lens");
  const float* values = args.values<float>(bias, {rows, biases}, "bias");
  const auto each = [&](const Tensor& penalty) { return args.values<float>(penalty, {rows}, "a penalty"); };
  const float *repetition = each(repetition_penalty), *presence = each(presence_penalty), *frequency = each(frequency_penalty);
  check_indices(ids, rows * biases, vocab_size, "token");
  for (int64_t row = 0; row < rows; ++row) {
    float* own = logits.data_ptr<float>() + row * vocab_size;
    for (int64_t at = row * biases; at < (row + 1) * biases; ++at)
      if (lengths[row] < until[at]) own[ids[at]] += values[at];
    const int64_t count = std::min(lengths[row], width);
    check_indices(tokens + row * width, count, vocab_size, "token");
    penalize(own, vocab_size, {tokens + row * width, count, prompts[row], repetition[row], presence[row], frequency[row]});
  }
}

Tensor sample_tokens(const Tensor& logits, const Optional& temperature, const Optional& top_k, const Optional& top_p,
                     const Optional& min_p, const Tensor& seeds, const Tensor& positions) {
  TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 0, "the logits must be [rows, vocabulary]");
  Arguments args;
  const int64_t rows = logits.size(0), vocab_size = logits.size(1);
  const auto each = [&](const Optional& setting) { return setting ? args.values<float>(*setting, {rows}, "a setting") : nullptr; };
  const float *all = args.values<float>(logits, logits.sizes(), "the logits"), *heat = each(temperature), *p = each(top_p), *least = each(min_p);
  const int64_t* k = top_k ? args.values<int64_t>(*top_k, {rows}, "top_k") : nullptr;
  const int64_t *seed = args.values<int64_t>(seeds, {rows}, "seeds"), *position = args.values<int64_t>(positions, {rows}, "positions");
  Tensor out = empty({rows}, seeds);
  int64_t* tokens = out.data_ptr<int64_t>();
  parallel(rows, kGrain / vocab_size + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      tokens[row] = sample(all + row * vocab_size, vocab_size, {heat ? heat[row] : 0, k ? k[row] : 0, p ? p[row] : 1, least ? least[row] : 0,
                                                                uint64_t(seed[row]), uint64_t(position[row])});
  });
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("penalize", &penalize_logits);
  library.def("sample", &sample_tokens);
}

}  // namespace awq
