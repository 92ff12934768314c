// Linear layers with their norm before and their activation or residual after, split over threads by tiles of outputs.
#include <cmath>

#include "tiles.h"

namespace awq {
namespace {

constexpr int64_t kFewRows = 8;     // up to here, unpacking again for every four rows is cheaper than a strip
constexpr int64_t kSlabRows = 192;  // rows staged at a time, which bounds the scratch memory

int64_t tiles_in(int64_t outputs) { return round_up(outputs, kTile) / kTile; }

void stage_row(const Projection& job, const Staged& in, Floats source, float* x, float* sums) {
  widen(source, x, job.inputs);
  normalize(x, job.inputs, job.norm);
  std::fill(x + job.inputs, x + in.stride, 0.f);
  const int64_t padded = in.group_words * 8;
  for (int64_t group = in.groups - 1; padded != job.group && group >= 0; --group) {
    std::memmove(x + group * padded, x + group * job.group, job.group * sizeof(float));
    std::fill(x + group * padded + job.group, x + (group + 1) * padded, 0.f);
  }
  for (int64_t group = 0; in.rows <= kFewRows && group < in.groups; ++group) {
    typedef float Eight __attribute__((vector_size(32)));
    Eight total{}, undo, inputs;
    std::memcpy(&undo, kUndoPlace, sizeof undo);
    for (int64_t word = 0; word < in.group_words; ++word, x += 8) {
      std::memcpy(&inputs, x, sizeof inputs);
      total += inputs;
      inputs *= undo;
      std::memcpy(x, &inputs, sizeof inputs);
    }
    sums[group] = ((total[0] + total[1]) + (total[2] + total[3])) + ((total[4] + total[5]) + (total[6] + total[7]));
  }
}

void compute_tile(const Projection& job, const Linear& layer, int64_t tile, const Staged& in, float* strip, float* out) {
  if (layer.words && in.rows <= kFewRows) packed_few_rows(layer, tile, in, out);
  else if (layer.words) packed_many_rows(layer, tile, in, strip, out);
  else if (layer.dense.type == Type::f16) dense_rows<Type::f16>(layer, job.inputs, tile, in, out);
  else if (layer.dense.type == Type::bf16) dense_rows<Type::bf16>(layer, job.inputs, tile, in, out);
  else dense_rows<Type::f32>(layer, job.inputs, tile, in, out);
  for (int64_t row = 0; layer.bias && row < in.rows; ++row)
    add(layer.bias + tile * kTile, out + row * kTile, std::min<int64_t>(kTile, layer.outputs - tile * kTile));
}

Vec activate(Vec x, Activation activation) {
  if (activation == Activation::silu) return x / (1.f + exponential(-x));
  if (activation == Activation::gelu_tanh) return x / (1.f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
  for (int lane = 0; lane < kLanes; ++lane) x[lane] *= .5f * (1.f + std::erf(x[lane] * 0.70710678f));
  return x;
}

void project_slab(const Projection& job, const Staged& in, int64_t first_row) {
  const bool gated = job.activation != Activation::none, halved = gated && job.layers.size() == 1;
  const auto width = [&](size_t result) { return job.layers[result].outputs / (halved ? 2 : 1); };
  int64_t tasks = 0;
  for (size_t result = 0; result < job.results.size(); ++result) tasks += tiles_in(width(result));

  parallel(tasks, 1, [&](int64_t begin, int64_t end) {
    const Scratch scratch(2 * in.rows * kTile + (in.rows > kFewRows ? kStripFloats : 0));
    float *out = scratch.get(), *up = out + in.rows * kTile, *strip = up + in.rows * kTile;
    for (int64_t task = begin; task < end; ++task) {
      size_t result = 0;
      int64_t tile = task;
      while (tile >= tiles_in(width(result))) tile -= tiles_in(width(result++));
      compute_tile(job, job.layers[result], tile, in, strip, out);
      if (gated) {
        compute_tile(job, job.layers.back(), halved ? tasks + tile : tile, in, strip, up);
        for (int64_t i = 0; i < in.rows * kTile; i += kLanes)
          write(out + i, activate(read<Vec>(out + i), job.activation) * read<Vec>(up + i));
      }
      const int64_t count = std::min<int64_t>(kTile, width(result) - tile * kTile);
      for (int64_t row = 0; row < in.rows; ++row) {
        const int64_t at = (first_row + row) * width(result) + tile * kTile;
        if (job.residual) add(job.residual + at, out + row * kTile, count);
        narrow(out + row * kTile, job.results[result] + at, count);
      }
    }
  });
}

}  // namespace

void project(const Projection& job) {
  if (job.rows == 0) return;
  const int64_t groups = job.group ? job.inputs / job.group : 0, group_words = round_up(job.group, 8) / 8;
  // The extra cache line keeps rows of a power-of-two width out of each other's cache sets.
  const int64_t stride = round_up(std::max(job.inputs, groups * group_words * 8), 16) + 16;
  const int64_t slabs = round_up(job.rows, kSlabRows) / kSlabRows;
  const int64_t slab_rows = slabs == 1 ? job.rows : round_up(round_up(job.rows, slabs) / slabs, kGemmRows);
  const Scratch scratch(slab_rows * (stride + groups));
  float *x = scratch.get(), *sums = x + slab_rows * stride;
  for (int64_t first = 0; first < job.rows; first += slab_rows) {
    const Staged in{x, sums, std::min(slab_rows, job.rows - first), stride, groups, group_words};
    parallel(in.rows, kFewRows, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        stage_row(job, in, job.x + (first + row) * job.inputs, x + row * stride, sums + row * groups);
    });
    project_slab(job, in, first);
  }
}

}  // namespace awq
