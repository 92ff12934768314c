// What the bindings share. A binding takes the arguments of its op, and checks every size, because the inner loops
// trust them. The files of this folder are compiled as one, since torch's headers take most of the build time.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "kernels.h"

// One namespace for each instruction set, so that several builds can share a process.
#define AWQ_FRAGMENT(name, library) TORCH_LIBRARY_FRAGMENT(name, library)
#define AWQ_BINDINGS(library) AWQ_FRAGMENT(AWQ_LIBRARY, library)

namespace awq {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Optionals = c10::List<Optional>;

constexpr int64_t kGrain = 16384;  // elements that are worth a thread

Floats strided(const Tensor& tensor) {
  const auto type = tensor.scalar_type();
  TORCH_CHECK(tensor.is_cpu(), "expected a tensor on the CPU, found one on ", tensor.device());
  TORCH_CHECK(type == at::kFloat || type == at::kHalf || type == at::kBFloat16, "no native kernel for ", type);
  return {const_cast<void*>(tensor.const_data_ptr()),
          type == at::kFloat ? Type::f32 : type == at::kHalf ? Type::f16 : Type::bf16};
}

Tensor empty(at::IntArrayRef shape, const Tensor& like) { return at::detail::empty_cpu(shape, like.scalar_type()); }

Tensor with_width(const Tensor& x, int64_t width) {
  at::DimVector shape(x.sizes());
  shape.back() = width;
  return empty(shape, x);
}

// Hands out checked pointers, and keeps alive the copies that it made of tensors that were not contiguous.
class Arguments {
 public:
  const Tensor& dense(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    TORCH_CHECK(tensor.is_cpu(), name, " is on ", tensor.device(), ", but the input is on the CPU");
    TORCH_CHECK(tensor.sizes() == shape, name, " has the shape ", tensor.sizes(), ", expected ", shape);
    return tensor.is_contiguous() ? tensor : copies_.emplace_back(tensor.contiguous());
  }
  Floats floats(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    return strided(dense(tensor, shape, name));
  }
  template <class T>
  const T* values(const Tensor& tensor, at::IntArrayRef shape, const char* name) {
    return dense(tensor, shape, name).const_data_ptr<T>();
  }
  Floats maybe(const Optional& tensor, at::IntArrayRef shape, const char* name) {
    return tensor ? floats(*tensor, shape, name) : Floats{};
  }
  Norm norm(const Optional& weight, int64_t width, double eps, double offset) {
    return {maybe(weight, {width}, "the norm's weight"), float(eps), float(offset)};
  }

 private:
  std::vector<Tensor> copies_;
};

template <class T>
void check_indices(const T* indices, int64_t count, int64_t limit, const char* name) {
  for (int64_t i = 0; i < count; ++i) TORCH_CHECK(indices[i] >= 0 && indices[i] < limit, "there is no ", name, " ", indices[i], " among ", limit);
}

}  // namespace
}  // namespace awq
