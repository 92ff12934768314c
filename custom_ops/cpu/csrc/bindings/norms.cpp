// Bindings of the norms.
#include "bindings/arguments.h"

namespace awq {
namespace {

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, double offset, const Optional& residual) {
  Arguments args;
  const int64_t width = x.size(-1);
  const Floats from = args.floats(x, x.sizes(), "the input"), added = args.maybe(residual, x.sizes(), "the residual");
  const Norm norm = args.norm(weight, width, eps, offset);
  Tensor out = empty(x.sizes(), x);
  const Floats to = strided(out);
  if (x.numel() == 0) return out;
  parallel(x.numel() / width, kGrain / width + 1, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t at = begin * width; at < end * width; at += width) {
      widen(from + at, row.data(), width);
      normalize(row.data(), width, norm);
      if (added) add(added + at, row.data(), width);
      narrow(row.data(), to + at, width);
    }
  });
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("rms_norm", &rms_norm);
}

}  // namespace awq
