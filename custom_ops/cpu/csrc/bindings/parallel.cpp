// The inner loops' way to torch's thread pool.
#include <ATen/Parallel.h>

#include "kernels.h"

namespace awq {

void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

}  // namespace awq
