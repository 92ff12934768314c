// Low-rank updates of up to a few layers on one input. A row's sums have one order, whatever other rows there are.
#include "simd.h"

namespace awq {
namespace {

constexpr int64_t kStagedRows = 48;  // staged at a time
constexpr int kRanks = 4, kRows = kRegisters / 8;

// low [R, kRanks] = x [R, inputs] @ a.T, for those of the kRanks rows of `a` that exist. `x` is padded with zeros.
template <int R>
void shrink_block(const float* x, int64_t stride, Floats a, int64_t inputs, int64_t ranks, float scaling, float* low, int64_t width) {
  Floats rows[kRanks];
  for (int j = 0; j < kRanks; ++j) rows[j] = a + std::min<int64_t>(j, ranks - 1) * inputs;
  Vec sums[R][kRanks] = {};
  const auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    AWQ_UNROLL for (int j = 0; j < kRanks; ++j) {
      __builtin_prefetch((rows[j] + (k + kRanks * inputs)).data, 0, 2);
      const Vec weights = load(rows[j], k, count);
      AWQ_UNROLL for (int r = 0; r < R; ++r) sums[r][j] = multiply_add(read<Vec>(x + r * stride + k), weights, sums[r][j]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= inputs; k += kLanes) step(k, kLanes);
  if (k < inputs) step(k, inputs - k);
  AWQ_UNROLL for (int r = 0; r < R; ++r)
    AWQ_UNROLL for (int j = 0; j < kRanks; ++j)
      if (j < ranks) low[r * width + j] = sum(sums[r][j]) * scaling;
}

// `count` rows of b [outputs, rank] as columns [rank, kTile].
template <Type T>
void turn_tile(void* b, int64_t rank, int64_t count, float* columns) {
  const auto turn = [&](const auto& vector_at) __attribute__((always_inline)) {
    for (int64_t first = 0; first < kTile; first += kLanes)
      for (int64_t j = 0; j < rank; j += kLanes) {
        Vec square[kLanes];
        AWQ_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = vector_at(first + i, j);
        transpose(square);
        AWQ_UNROLL for (int i = 0; i < kLanes; ++i) write(columns + (j + i) * kTile + first, square[i]);
      }
  };
  const auto prefetch = [&](int64_t row, int64_t j) { __builtin_prefetch((Floats{b, T} + ((row + 4 * kTile) * rank + j)).data, 0, 2); };
  if (count == kTile && rank % kLanes == 0) turn([&](int64_t row, int64_t j) { return prefetch(row, j), load<T>(b, row * rank + j); });
  else turn([&](int64_t row, int64_t j) { return prefetch(row, j), load({b, T}, std::min(row, count - 1) * rank + j, rank - j); });
}

}  // namespace

void add_lora(const LowRank& job) {
  const int64_t layers = job.adapters.size(), width = layers * job.rank, stride = round_up(job.inputs, 16) + 16;
  const int64_t slab = std::min(job.rows, kStagedRows), blocks = round_up(job.rank, kRanks) / kRanks;
  const bool gated = job.activation != Activation::none;
  const auto tiles_in = [&](size_t result) { return round_up(job.adapters[result].outputs, kTile) / kTile; };
  int64_t tiles = 0;
  for (size_t result = 0; result < job.results.size(); ++result) tiles += tiles_in(result);
  const Scratch scratch(slab * (stride + width));
  float *shared = scratch.get(), *low = shared + slab * stride;

  for (int64_t first = 0; first < job.rows; first += slab) {
    const int64_t rows = std::min(slab, job.rows - first);
    const auto stage = [&](float* x, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        widen(job.x + (first + row) * job.inputs, x + row * stride, job.inputs);
        normalize(x + row * stride, job.inputs, job.norm);
        std::fill(x + row * stride + job.inputs, x + (row + 1) * stride, 0.f);
      }
    };
    const bool is_shared = rows > kRows;  // a few rows are sooner staged by each thread than fetched from another's cache
    if (is_shared) parallel(rows, kRows, [&](int64_t begin, int64_t end) { stage(shared, begin, end); });
    parallel(layers * blocks, 1, [&](int64_t begin, int64_t end) {
      const Scratch unshared(is_shared ? 0 : rows * stride);
      float* x = is_shared ? shared : unshared.get();
      if (!is_shared) stage(x, 0, rows);
      for (int64_t task = begin; task < end; ++task) {
        const Adapter& own = job.adapters[task / blocks];
        const int64_t j = task % blocks * kRanks;
        for (int64_t row = 0; row < rows; row += rows - row >= kRows ? kRows : 1)
          (rows - row >= kRows ? shrink_block<kRows> : shrink_block<1>)(x + row * stride, stride, own.a + j * job.inputs, job.inputs, job.rank - j,
                                                                        own.scaling, low + row * width + task / blocks * job.rank + j, width);
      }
    });
    parallel(tiles, 1, [&](int64_t begin, int64_t end) {
      const int64_t size = round_up(job.rank, kLanes) * kTile;
      const Scratch columns(2 * size);
      for (int64_t task = begin; task < end; ++task) {
        int64_t result = 0, tile = task;
        while (tile >= tiles_in(result)) tile -= tiles_in(result++);
        const int64_t outputs = job.adapters[result].outputs, count = std::min<int64_t>(kTile, outputs - tile * kTile);
        for (int side = 0; side <= gated; ++side) {
          const Floats b = job.adapters[result + side].b + tile * kTile * job.rank;
          __builtin_prefetch((job.adapters[result + side].base + (first * outputs + (tile + 1) * kTile)).data);
          AWQ_TYPED(turn_tile, b)(b.data, job.rank, count, columns.get() + side * size);
        }
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t at = (first + row) * outputs + tile * kTile;
          const auto updated = [&](int side, Vec (&sums)[1][kTileVectors]) __attribute__((always_inline)) {
            gemm_block(low + row * width + (result + side) * job.rank, 0, columns.get() + side * size, kTile, job.rank, sums);
            AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v)
              if (v * kLanes < count) sums[0][v] += load(job.adapters[result + side].base, at + v * kLanes, count - v * kLanes);
          };
          Vec out[1][kTileVectors] = {}, up[1][kTileVectors] = {};
          updated(0, out);
          if (gated) updated(1, up);
          AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v)
            if (v * kLanes < count)
              store(job.results[result], at + v * kLanes, count - v * kLanes, gated ? activate(out[0][v], job.activation) * up[0][v] : out[0][v]);
        }
      }
    });
  }
}

}  // namespace awq
