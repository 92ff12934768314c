// Low-rank updates of up to a few layers on one input. A row's sums have one order, whatever other rows there are.
#include <numeric>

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

int64_t adapter_of(const LowRank& job, int64_t row) { return job.adapter_ids ? job.adapter_ids[row] : 0; }

// The rows of a slab, from `begin` to `end`, that have one adapter. Its weights are read once for all of them.
struct Group {
  int64_t adapter, begin, end;
};

// Rows that are staged together, in the order of their adapters.
struct Slab {
  const int64_t* rows;  // their places in the input
  int64_t count;
  std::vector<Group> groups;
  float* low;  // [count, layers, rank]

  Slab(const LowRank& job, const int64_t* rows, int64_t count, float* low) : rows(rows), count(count), low(low) {
    for (int64_t row = 0; row < count; ++row) {
      const int64_t adapter = adapter_of(job, rows[row]);
      if (groups.empty() || groups.back().adapter != adapter) groups.push_back({adapter, row, row});
      ++groups.back().end;
    }
  }
};

// Fills `slab.low`. `shared` has room for the slab's inputs, `stride` apart.
void shrink(const LowRank& job, const Slab& slab, float* shared, int64_t stride) {
  const int64_t layers = job.layers.size(), width = layers * job.rank, blocks = round_up(job.rank, kRanks) / kRanks;
  const auto adapted = std::find_if(slab.groups.begin(), slab.groups.end(), [](const Group& group) { return group.adapter >= 0; });
  if (adapted == slab.groups.end()) return;
  const auto stage = [&](float* x, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      widen(job.x + slab.rows[row] * job.inputs, x + row * stride, job.inputs);
      normalize(x + row * stride, job.inputs, job.norm);
      std::fill(x + row * stride + job.inputs, x + (row + 1) * stride, 0.f);
    }
  };
  const bool is_shared = slab.count > kRows;  // a few rows are sooner staged by each thread than fetched from another's cache
  if (is_shared) parallel(slab.count, kRows, [&](int64_t begin, int64_t end) { stage(shared, begin, end); });
  parallel((slab.groups.end() - adapted) * layers * blocks, 1, [&](int64_t begin, int64_t end) {
    const Scratch unshared(is_shared ? 0 : slab.count * stride);
    float* x = is_shared ? shared : unshared.get();
    if (!is_shared) stage(x, 0, slab.count);
    for (int64_t task = begin; task < end; ++task) {
      const Group& group = adapted[task / blocks / layers];
      const int64_t layer = task / blocks % layers, j = task % blocks * kRanks;
      const AdaptedLayer& own = job.layers[layer];
      const Floats a = own.a + (group.adapter * job.rank + j) * job.inputs;
      for (int64_t row = group.begin; row < group.end;) {
        const int64_t left = group.end - row, taken = left >= kRows ? kRows : left >= 2 ? 2 : 1;
        const auto block = taken == kRows ? shrink_block<kRows> : taken == 2 ? shrink_block<2> : shrink_block<1>;
        block(x + row * stride, stride, a, job.inputs, job.rank - j, own.scaling, slab.low + row * width + layer * job.rank + j, width);
        row += taken;
      }
    }
  });
}

// One tile of one result, for a group's rows. `columns` has room for two tiles of B, `size` apart.
void expand_tile(const LowRank& job, const Slab& slab, const Group& group, int64_t result, int64_t tile, float* columns, int64_t size) {
  const int64_t width = job.layers.size() * job.rank, outputs = job.layers[result].outputs;
  const int64_t count = std::min<int64_t>(kTile, outputs - tile * kTile);
  const bool gated = job.activation != Activation::none, is_adapted = group.adapter >= 0;
  for (int side = 0; is_adapted && side <= gated; ++side) {
    const AdaptedLayer& own = job.layers[result + side];
    const Floats b = own.b + (group.adapter * outputs + tile * kTile) * job.rank;
    __builtin_prefetch((own.base + (slab.rows[group.begin] * outputs + (tile + 1) * kTile)).data);
    AWQ_TYPED(turn_tile, b)(b.data, job.rank, count, columns + side * size);
  }
  for (int64_t row = group.begin; row < group.end; ++row) {
    const int64_t at = slab.rows[row] * outputs + tile * kTile;
    const auto updated = [&](int side, Vec (&sums)[1][kTileVectors]) __attribute__((always_inline)) {
      if (is_adapted) gemm_block(slab.low + row * width + (result + side) * job.rank, 0, columns + side * size, kTile, job.rank, sums);
      AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v)
        if (v * kLanes < count) sums[0][v] += load(job.layers[result + side].base, at + v * kLanes, count - v * kLanes);
    };
    Vec out[1][kTileVectors] = {}, up[1][kTileVectors] = {};
    updated(0, out);
    if (gated) updated(1, up);
    AWQ_UNROLL for (int v = 0; v < kTileVectors; ++v)
      if (v * kLanes < count)
        store(job.results[result], at + v * kLanes, count - v * kLanes, gated ? activate(out[0][v], job.activation) * up[0][v] : out[0][v]);
  }
}

void expand(const LowRank& job, const Slab& slab) {
  const auto tiles_in = [&](size_t result) { return round_up(job.layers[result].outputs, kTile) / kTile; };
  int64_t tiles = 0;
  for (size_t result = 0; result < job.results.size(); ++result) tiles += tiles_in(result);
  parallel(tiles, 1, [&](int64_t begin, int64_t end) {
    const int64_t size = round_up(job.rank, kLanes) * kTile;
    const Scratch columns(2 * size);
    for (const Group& group : slab.groups)
      for (int64_t task = begin; task < end; ++task) {
        int64_t result = 0, tile = task;
        while (tile >= tiles_in(result)) tile -= tiles_in(result++);
        expand_tile(job, slab, group, result, tile, columns.get(), size);
      }
  });
}

}  // namespace

void add_lora(const LowRank& job) {
  std::vector<int64_t> order(job.rows);
  std::iota(order.begin(), order.end(), 0);
  const auto by_adapter = [&](int64_t first, int64_t second) { return adapter_of(job, first) < adapter_of(job, second); };
  if (!std::is_sorted(order.begin(), order.end(), by_adapter)) std::stable_sort(order.begin(), order.end(), by_adapter);

  const int64_t most = std::min(job.rows, kStagedRows), stride = round_up(job.inputs, 16) + 16;
  const Scratch scratch(most * (stride + job.layers.size() * job.rank));
  for (int64_t first = 0; first < job.rows; first += most) {
    const Slab slab(job, order.data() + first, std::min(most, job.rows - first), scratch.get() + most * stride);
    shrink(job, slab, scratch.get(), stride);
    expand(job, slab);
  }
}

}  // namespace awq
