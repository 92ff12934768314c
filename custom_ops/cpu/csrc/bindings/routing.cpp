// Bindings of the ops before and after a block's experts.
#include "bindings/arguments.h"

namespace awq {
namespace {

std::tuple<Tensor, Tensor> top_experts(const Tensor& scores, int64_t k, bool softmax, bool normalize) {
  TORCH_CHECK(scores.dim() > 0 && k > 0 && k <= scores.size(-1), "cannot take the top ", k, " of scores of shape ", scores.sizes());
  at::DimVector shape(scores.sizes());
  shape.back() = k;
  Tensor shares = at::detail::empty_cpu(shape, softmax ? at::kFloat : scores.scalar_type());
  Tensor chosen = at::detail::empty_cpu(shape, at::kLong);
  Arguments args;
  const int64_t experts = scores.size(-1);
  route({args.floats(scores, scores.sizes(), "the scores"), strided(shares), chosen.data_ptr<int64_t>(), scores.numel() / experts,
         experts, k, softmax, normalize});
  return {shares, chosen};
}

Tensor mix_experts(const Tensor& x, const Tensor& shares) {
  TORCH_CHECK(x.dim() == 3, "expected results of shape [tokens, choices, features], found ", x.sizes());
  const int64_t tokens = x.size(0), k = x.size(1), width = x.size(2);
  Tensor out = empty({tokens, width}, x);
  Arguments args;
  mix({args.floats(x, x.sizes(), "the results"), args.floats(shares, {tokens, k}, "the shares"), strided(out), tokens, k, width});
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("top_experts", &top_experts);
  library.def("mix_experts", &mix_experts);
}

}  // namespace awq
