// Bindings of the batch-invariant forms of torch's own functions.
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/accumulate.h>

#include "bindings/arguments.h"

namespace awq {
namespace {

Tensor pointwise(const Tensor& x, std::string_view function) {
  const Pointwise apply = pointwise_named(function);
  TORCH_CHECK(apply, "no pointwise function ", function);
  Arguments args;
  Tensor out = empty(x.sizes(), x);
  apply(args.floats(x, x.sizes(), "the input"), strided(out), x.numel());
  return out;
}

Tensor ordered_sum(const Tensor& x, int64_t dim, bool keepdim, bool mean) {
  dim = c10::maybe_wrap_dim(dim, x.dim(), /*wrap_scalar=*/false);
  at::DimVector shape(x.sizes());
  if (keepdim) shape[dim] = 1;
  else shape.erase(shape.begin() + dim);
  Arguments args;
  Tensor out = empty(shape, x);
  sum_in_order({.x = args.floats(x, x.sizes(), "the input"),
                .result = strided(out),
                .outer = c10::multiply_integers(x.sizes().slice(0, dim)),
                .terms = x.size(dim),
                .inner = c10::multiply_integers(x.sizes().slice(dim + 1)),
                .is_last_dim = dim == x.dim() - 1,
                .divisor = mean ? float(x.size(dim)) : 1.f});
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("pointwise", &pointwise);
  library.def("ordered_sum", &ordered_sum);
}

}  // namespace awq
