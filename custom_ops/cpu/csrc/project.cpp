// Linear layers with their norm before and their activation or residual after, split over threads by tiles of outputs.
#include <cmath>
#include <numeric>

#include "matmul_int8.h"
#include "matmul_int16.h"
#include "matmul_amx.h"
#include "matmul_neon.h"

namespace awq {
namespace {

constexpr int64_t kFewRows = 8;     // up to here, unpacking again for every four rows is cheaper than a strip
constexpr int64_t kInt8Rows = 8;    // from here on the product is bound by arithmetic, so 8-bit inputs gain
constexpr int64_t kPairedRows = kHasWinograd ? 2 : 3;  // from here on, unpacking to 16 bits pays
constexpr int64_t kMaxPackedRows = kRegisters == 32 ? 32 : 8;  // and beyond, doing so only once
constexpr int64_t kStagedInputs = 4096;  // that are worth a thread
constexpr int64_t kRunTiles = 128;  // for one row, which is bound by memory: as many tiles are read at once
constexpr int64_t kTaskWeights = 8 << 20;  // at most, so that a thread soon comes to a point where it can be spared
constexpr int64_t kSlabRows = 192;  // rows staged at a time, which bounds the scratch memory

int64_t tiles_in(int64_t outputs) { return round_up(outputs, kTile) / kTile; }

int64_t padded_group(const Projection& job) { return round_up(job.group, kGroupMultiple); }
int64_t span_of(const Projection& job) { return std::gcd(padded_group(job), kLongestSpan); }
int64_t groups_in(const Projection& job) { return job.group ? job.inputs / job.group : 0; }

// The extra cache line keeps rows of a power-of-two width out of each other's cache sets.
int64_t row_stride(const Projection& job) {
  return round_up(std::max(job.inputs, groups_in(job) * padded_group(job)), 16) + 16;
}

void stage_row(const Projection& job, int64_t row, float* x) {
  widen(job.x + (job.x_rows ? job.x_rows[row] : row) * job.inputs, x, job.inputs);
  normalize(x, job.inputs, job.norm);
  std::fill(x + job.inputs, x + row_stride(job), 0.f);
  const int64_t padded = padded_group(job);
  for (int64_t group = groups_in(job) - 1; padded != job.group && group >= 0; --group) {
    std::memmove(x + group * padded, x + group * job.group, job.group * sizeof(float));
    std::fill(x + group * padded + job.group, x + (group + 1) * padded, 0.f);
  }
}

void prepare_for_codes_in_place(const Staged& in, float* x, float* sums) {
  for (int64_t span = 0; span < in.spans(); ++span) {
    typedef float Eight __attribute__((vector_size(32)));
    Eight total{}, undo, inputs;
    std::memcpy(&undo, kUndoPlace, sizeof undo);
    for (int64_t word = 0; word < in.span_words; ++word, x += 8) {
      std::memcpy(&inputs, x, sizeof inputs);
      total += inputs;
      inputs *= undo;
      std::memcpy(x, &inputs, sizeof inputs);
    }
    sums[span] = ((total[0] + total[1]) + (total[2] + total[3])) + ((total[4] + total[5]) + (total[6] + total[7]));
  }
}

// Some columns of some rows of a result.
struct Window {
  Floats result;
  int64_t width, first_row, rows, first_column, columns;
};

// Writes `out` [rows, kTile] to the window. The arithmetic hides the wait for its cache lines.
void finish_tile(const Projection& job, const float* out, const float* up, const Window to) {
  const Floats residual = job.residual;
  const Activation activation = job.activation;
  const int64_t* const places = job.result_rows;
  const auto start = [&](int64_t row) { return (places ? places[to.first_row + row] : to.first_row + row) * to.width + to.first_column; };
  for (int64_t row = 0; row < to.rows; ++row) {
    for (int line = 0; row + kFewRows < to.rows && line < kTile; line += 32) {
      __builtin_prefetch((to.result + (start(row + kFewRows) + line)).data, 1);
      if (residual) __builtin_prefetch((residual + (start(row + kFewRows) + line)).data);
    }
    const int64_t at = start(row);
    for (int64_t i = 0; i < to.columns; i += kLanes) {
      Vec value = read<Vec>(out + row * kTile + i);
      if (up) value = activate(value, activation) * read<Vec>(up + row * kTile + i);
      if (residual) value += load(residual, at + i, to.columns - i);
      store(to.result, at + i, to.columns - i, value);
    }
  }
}

// `product(layer, tile, tiles, room, out)` fills `out` [tiles, rows, kTile] with at most `run` tiles from `tile` on. It may
// use `room` floats of its own.
template <class Product>
void project_slab(const Projection& job, int64_t first_row, int64_t rows, int64_t run, int64_t room, const Product& product) {
  const bool gated = job.activation != Activation::none, halved = gated && job.layers.size() == 1;
  const auto width = [&](size_t result) { return job.layers[result].outputs / (halved ? 2 : 1); };
  int64_t all_tiles = 0;  // of the results, one after another
  for (size_t result = 0; result < job.results.size(); ++result) all_tiles += tiles_in(width(result));
  const int64_t own_first = all_tiles * job.part / job.parts, own_tiles = all_tiles * (job.part + 1) / job.parts - own_first;

  const int64_t longest = std::clamp<int64_t>(kTaskWeights / (job.inputs * kTile * (gated ? 2 : 1)), 1, run);
  const int64_t tasks = std::min(own_tiles, round_up(round_up(own_tiles, longest) / longest, num_threads()));
  const auto start = [&](int64_t task) { return own_first + own_tiles / tasks * task + std::min(task, own_tiles % tasks); };
  run_tasks(tasks, [&](int64_t task) {
    const int64_t begin = start(task), end = start(task + 1), size = rows * kTile;
    const Scratch scratch(2 * (end - begin) * size + room);
    float *out = scratch.get(), *up = out + (end - begin) * size;
    for (int64_t next = begin, tiles = 0; next < end; next += tiles) {
      size_t result = 0;
      int64_t first = next;
      while (first >= tiles_in(width(result))) first -= tiles_in(width(result++));
      tiles = std::min(end - next, tiles_in(width(result)) - first);
      const auto compute = [&](const Linear& layer, int64_t from, float* to) {
        product(layer, from, tiles, up + (end - begin) * size, to);
        for (int64_t tile = from; layer.bias && tile < from + tiles; ++tile)
          for (int64_t row = 0; row < rows; ++row, to += kTile)
            add(layer.bias + tile * kTile, to, std::min<int64_t>(kTile, layer.outputs - tile * kTile));
      };
      compute(job.layers[result], first, out);
      if (gated) compute(job.layers.back(), halved ? all_tiles + first : first, up);
      for (int64_t tile = first; tile < first + tiles; ++tile) {
        const int64_t own = (tile - first) * size, columns = std::min<int64_t>(kTile, width(result) - tile * kTile);
        finish_tile(job, out + own, gated ? up + own : nullptr, {job.results[result], width(result), first_row, rows, tile * kTile, columns});
      }
    }
  });
}

int64_t even_slab(int64_t rows, int64_t most, int64_t multiple) {
  const int64_t slabs = round_up(rows, most) / most;
  return slabs == 1 ? rows : round_up(round_up(rows, slabs) / slabs, multiple);
}

void project_in_floats(const Projection& job) {
  const int64_t groups = groups_in(job), stride = row_stride(job), slab = even_slab(job.rows, kSlabRows, kGemmRows);
  const int64_t span = span_of(job), group_spans = padded_group(job) / span;
  const Scratch scratch(slab * (stride + groups * group_spans));
  float *x = scratch.get(), *sums = x + slab * stride;
  for (int64_t first = 0; first < job.rows; first += slab) {
    const Staged in{x, sums, std::min(slab, job.rows - first), stride, groups, group_spans, span / 8};
    const bool few = in.rows <= kFewRows;
    parallel(in.rows, kFewRows, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        stage_row(job, first + row, x + row * stride);
        prepare_for_codes_in_place(in, x + row * stride, sums + row * in.spans());
      }
    });
    project_slab(job, first, in.rows, 1, few ? 0 : kStripFloats, [&](const Linear& layer, int64_t tile, int64_t, float* room, float* out) {
      if (layer.qweight && few) packed_few_rows(layer, tile, in, out);
      else if (layer.qweight) packed_many_rows(layer, tile, in, room, out);
      else if (layer.dense.type == Type::f16) dense_rows<Type::f16>(layer, job.inputs, tile, in, out);
      else if (layer.dense.type == Type::bf16) dense_rows<Type::bf16>(layer, job.inputs, tile, in, out);
      else dense_rows<Type::f32>(layer, job.inputs, tile, in, out);
    });
  }
}

#if AWQ_HAS_INTEGER_PRODUCT
template <class Round>
void stage_rows(const Projection& job, int64_t first, int64_t rows, const Round& round) {
  parallel(rows, kStagedInputs / job.inputs + 1, [&](int64_t begin, int64_t end) {
    const Scratch x(row_stride(job));
    for (int64_t row = begin; row < end; ++row) {
      stage_row(job, first + row, x.get());
      round(x.get(), row);
    }
  });
}
#endif

#if defined(AWQ_DOTPROD)
void project_in_steps(const Projection& job) {
  const int64_t groups = groups_in(job), span = span_of(job), width = groups * padded_group(job);
  const int64_t slab = even_slab(job.rows, kSlabRows, kNeonRows);
  const Scratch<StepInputs> steps(slab * width / kStepInputs);
  const Scratch<Stepped::Span> summaries(slab * width / span);
  for (int64_t first = 0; first < job.rows; first += slab) {
    const Stepped in{steps.get(), summaries.get(), std::min(slab, job.rows - first), groups, padded_group(job) / span, span / kGroupMultiple};
    stage_rows(job, first, in.rows, [&](const float* x, int64_t row) { round_to_steps(x, in, row); });
    const int64_t run = in.rows <= kFewRows ? kRunTiles / in.rows : 1;
    project_slab(job, first, in.rows, run, 0, [&](const Linear& layer, int64_t tile, int64_t tiles, float*, float* out) {
      AWQ_TYPED(stepped_tiles, layer.scales)(layer, tile, tiles, in, out);
    });
  }
}
#endif

#if defined(__AVX2__)
template <int Planes>
void project_in_integers(const Projection& job) {
  static_assert(kPairedRows <= 3, "two planes have kernels for one row and for two");
  const int64_t groups = groups_in(job), span = Planes == 2 ? span_of(job) : padded_group(job);
  const int64_t group_spans = padded_group(job) / span, span_blocks = span / kGroupMultiple;
  const int64_t slab = even_slab(job.rows, kIntegerSlab, 4);
  const Scratch<Block<Planes>> blocks(slab * groups * group_spans * span_blocks);
  const Scratch<typename Rounded<Planes>::Sum> sums(slab * groups * group_spans);
  for (int64_t first = 0; first < job.rows; first += slab) {
    const Rounded<Planes> in{blocks.get(), sums.get(), std::min(slab, job.rows - first), groups, group_spans, span_blocks};
    stage_rows(job, first, in.rows, [&](const float* x, int64_t row) { round_row(x, in, row); });
    const auto kernel = [&] {
      if constexpr (Planes == 1) return integer_tiles<1, 0>;
      else return in.rows == 1 ? integer_tiles<2, 1> : integer_tiles<2, 2>;
    }();
    project_slab(job, first, in.rows, in.rows <= kFewRows ? kRunTiles / in.rows : 1, 0,
                 [&](const Linear& layer, int64_t tile, int64_t tiles, float*, float* out) { kernel(layer, tile, tiles, in, out); });
  }
}

#if defined(AWQ_AMX)
constexpr int64_t kPlanarRows = 4;  // from here on, the way through memory into AMX's registers pays
constexpr int64_t kPlanarInputs = 640 << 10;  // staged at a time: they stay in the second-level cache

void project_in_planes(const Projection& job) {
  const int64_t groups = groups_in(job), span = span_of(job), group_spans = padded_group(job) / span;
  const int64_t slab = even_slab(job.rows, std::clamp<int64_t>(kPlanarInputs / job.inputs, 64, 512), kAmxRows);
  const int64_t stride = slab < kAmxRows ? slab : round_up(slab, kAmxRows);
  const Scratch<Planes> planes(stride * groups * group_spans * (span > kAmxDepth ? 2 : 1));
  const Scratch scales(stride * groups * group_spans);
  for (int64_t first = 0; first < job.rows; first += slab) {
    const Planar in{planes.get(), scales.get(), std::min(slab, job.rows - first), stride, groups, group_spans, span / kGroupMultiple};
    stage_rows(job, first, in.rows, [&](const float* x, int64_t row) { split_row(x, in, row); });
    const auto kernel = in.steps() == 2 ? planar_tiles<2> : planar_tiles<1>;
    project_slab(job, first, in.rows, in.rows > kMaxPackedRows ? 1 : kRunTiles / in.rows, 0,
                 [&](const Linear& layer, int64_t tile, int64_t tiles, float*, float* out) { kernel(layer, tile, tiles, in, out); });
  }
}
#endif

void project_in_pairs(const Projection& job) {
  const int64_t groups = groups_in(job), span = span_of(job), width = groups * padded_group(job);
  const int64_t slab = even_slab(job.rows, kSlabRows, kUnpackedRows);
  const Scratch<Paired::Block> blocks(slab * width / kGroupMultiple);
  const Scratch<Paired::Span> summaries(slab * width / span);
  for (int64_t first = 0; first < job.rows; first += slab) {
    const Paired in{blocks.get(), summaries.get(), std::min(slab, job.rows - first), groups, padded_group(job) / span, span / kGroupMultiple};
    const bool is_unpacked = in.rows > kMaxPackedRows;
    stage_rows(job, first, in.rows, [&](const float* x, int64_t row) { pair_row(x, in, row); });
    project_slab(job, first, in.rows, is_unpacked ? 1 : kRunTiles / in.rows, is_unpacked * sizeof(Unpacked) / sizeof(float),
                 [&](const Linear& layer, int64_t tile, int64_t tiles, float* room, float* out) {
                   paired_tiles(layer, tile, tiles, in, is_unpacked ? new (room) Unpacked : nullptr, out);
                 });
  }
}
#endif

}  // namespace

void project(const Projection& job) {
  if (job.rows == 0) return;
#if defined(AWQ_AMX)
  if (job.group && job.x.type != Type::f32 && job.rows >= kPlanarRows) return project_in_planes(job);
#endif
#if defined(AWQ_DOTPROD)
  if (job.group && job.x.type != Type::f32) return project_in_steps(job);
#endif
#if defined(__AVX2__)
  if (job.group && job.int8 && job.rows >= kInt8Rows) return project_in_integers<1>(job);
  if (job.group && job.x.type != Type::f32) return job.rows < kPairedRows ? project_in_integers<2>(job) : project_in_pairs(job);
#endif
  project_in_floats(job);
}

}  // namespace awq
