// Calls the inner loops without torch. It reads a call's arguments from stdin, and afterwards writes them all to stdout.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "kernels.h"
#include "recurrent.h"

namespace awq {

// As if there were three threads.
int num_threads() { return 3; }

void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  for (int64_t index = 0; index < count; ++index) task(index);
}

namespace {

// Hands out the arguments in their order.
class Call {
 public:
  bool receive() {
    int64_t count;
    if (!read(&count, sizeof count)) return false;
    arguments_.resize(count);
    for (Argument& argument : arguments_) {
      if (!read(&argument.header, sizeof argument.header)) return false;
      argument.room.assign(argument.header.size + 2 * kMargin, char(0xFF));
      if (!read(argument.data(), argument.header.size)) return false;
    }
    return true;
  }

  void reply() {
    for (Argument& argument : arguments_) std::fwrite(argument.data(), 1, argument.header.size, stdout);
    std::fflush(stdout);
  }

  bool is_used_up() const { return next_ == arguments_.size(); }

  Floats floats() {
    Argument& argument = arguments_.at(next_++);
    return argument.header.type < 0 ? Floats{} : Floats{argument.data(), Type(argument.header.type)};
  }
  template <class T>
  T* array() { return static_cast<T*>(floats().data); }
  int64_t integer() { return *array<int64_t>(); }
  bool flag() { return integer(); }
  float number() { return *array<float>(); }
  std::string text() { return array<char>(); }

  Norm norm() { return {floats(), number(), number()}; }
  Linear linear() { return {floats(), array<uint32_t>(), floats(), array<uint8_t>(), floats(), integer()}; }
  AdaptedLayer adapted_layer() { return {floats(), floats(), floats(), integer(), number()}; }
  Activation activation() { return Activation(integer()); }
  Sequences sequences() { return {integer(), array<int32_t>(), array<int32_t>(), array<int32_t>()}; }

  template <class Item>
  std::vector<Item> list(Item (Call::*take)()) {
    std::vector<Item> items(integer());
    for (Item& item : items) item = (this->*take)();
    return items;
  }

 private:
  static constexpr int64_t kMargin = 512;  // of NaN on each side, which spoils a result that has read too far

  struct Argument {
    struct {
      int64_t type, size;  // the type is negative for None
    } header;
    std::vector<char> room;
    char* data() { return room.data() + kMargin; }
  };

  static bool read(void* to, size_t size) { return std::fread(to, 1, size, stdin) == size; }

  std::vector<Argument> arguments_;
  size_t next_ = 0;
};

Projection projection(Call& in) {
  return {in.floats(), in.integer(), in.integer(), in.integer(), in.flag(), in.norm(), in.list(&Call::linear), in.activation(),
          in.floats(), in.list(&Call::floats)};
}

void call_project(Call& in) { project(projection(in)); }

void call_project_experts(Call& in) { project_experts({projection(in), in.array<int64_t>(), in.integer(), in.integer()}); }

void call_route(Call& in) { route({in.floats(), in.floats(), in.array<int64_t>(), in.integer(), in.integer(), in.integer(), in.flag(), in.flag()}); }

void call_mix(Call& in) { mix({in.floats(), in.floats(), in.floats(), in.integer(), in.integer(), in.integer()}); }

void call_add_lora(Call& in) {
  add_lora({in.floats(), in.integer(), in.integer(), in.integer(), in.norm(), in.list(&Call::adapted_layer), in.activation(),
            in.list(&Call::floats), in.array<int64_t>()});
}

void call_screen(Call& in) {
  screen({in.floats(), in.integer(), in.integer(), in.norm(), in.linear(), in.array<uint32_t>(), in.array<float>(), in.array<float>(),
          in.array<bool>(), in.integer(), in.array<float>()});
}

void call_attend(Call& in) {
  Attention job;
  for (int64_t* size : {&job.tokens, &job.seqs, &job.heads, &job.kv_heads, &job.head_dim, &job.rotary_dim, &job.num_slots, &job.block_size,
                        &job.table_width, &job.sliding_window, &job.chunk_size})
    *size = in.integer();
  for (Floats* floats : {&job.query, &job.key, &job.value, &job.cos, &job.sin, &job.sinks, &job.result, &job.key_cache, &job.value_cache})
    *floats = in.floats();
  job.query_norm = in.norm();
  job.key_norm = in.norm();
  job.slot_mapping = in.array<int64_t>();
  for (const int32_t** indices : {&job.block_table, &job.seq_lens, &job.query_start_loc, &job.last_visible}) *indices = in.array<int32_t>();
  job.scale = in.number();
  job.softcap = in.number();
  job.cache_bits = in.integer();
  job.key_statistics = {in.floats(), in.floats(), in.integer()};
  attend(job);
}

void call_latents(Call& in) {
  LatentAttention job;
  for (int64_t* size : {&job.tokens, &job.seqs, &job.table_width, &job.heads, &job.key_dim, &job.latent_dim, &job.value_dim, &job.block_size,
                        &job.rotary_dim})
    *size = in.integer();
  for (Floats* floats : {&job.query, &job.latent, &job.rotary_key, &job.key_weight, &job.value_weight, &job.latent_cache, &job.rotary_cache,
                         &job.result})
    *floats = in.floats();
  job.slot_mapping = in.array<int64_t>();
  for (const int32_t** indices : {&job.block_table, &job.seq_lens, &job.query_start_loc}) *indices = in.array<int32_t>();
  job.scale = in.number();
  attend_to_latents(job);
}

void call_convolve(Call& in) {
  convolve({in.sequences(), in.integer(), in.integer(), in.floats(), in.floats(), in.floats(), in.floats(), in.floats(), in.flag()});
}

void call_delta_rule(Call& in) {
  DeltaRule job{in.sequences()};
  for (int64_t* size : {&job.heads, &job.key_heads, &job.key_dim, &job.value_dim, &job.decay_rows, &job.decay_columns}) *size = in.integer();
  for (Floats* floats : {&job.query, &job.key, &job.value, &job.log_decay, &job.beta, &job.result}) *floats = in.floats();
  job.states = in.array<float>();
  job.l2_norm = in.flag();
  job.scale = in.number();
  apply_delta_rule(job);
}

void call_sum(Call& in) { sum_in_order({in.floats(), in.floats(), in.integer(), in.integer(), in.integer(), in.flag(), in.number()}); }

void call_pointwise(Call& in) {
  const Pointwise apply = pointwise_named(in.text());
  const Floats x = in.floats(), result = in.floats();
  apply(x, result, in.integer());
}

// Each row is normalised, rotated and added to, as far as there are arguments for that.
void call_rowwise(Call& in) {
  const Floats x = in.floats(), result = in.floats();
  const int64_t rows = in.integer(), width = in.integer();
  const Norm norm = in.norm();
  const Floats residual = in.floats();
  const int64_t rotated = in.integer();
  const float *cos = in.array<float>(), *sin = in.array<float>();
  std::vector<float> wide(width);
  for (int64_t row = 0; row < rows; ++row) {
    widen(x + row * width, wide.data(), width);
    normalize(wide.data(), width, norm);
    rotate(wide.data(), cos + row * rotated, sin + row * rotated, rotated);
    if (residual) add(residual + row * width, wide.data(), width);
    narrow(wide.data(), result + row * width, width);
  }
}

void call_penalize(Call& in) {
  float* logits = in.array<float>();
  const int64_t vocab_size = in.integer();
  penalize(logits, vocab_size, {in.array<int64_t>(), in.integer(), in.integer(), in.number(), in.number(), in.number()});
}

void call_sample(Call& in) {
  int64_t* token = in.array<int64_t>();
  const float* logits = in.array<float>();
  const int64_t vocab_size = in.integer();
  *token = sample(logits, vocab_size, {in.number(), in.integer(), in.number(), in.number(), uint64_t(in.integer()), uint64_t(in.integer())});
}

void call_checksum(Call& in) {
  uint64_t* sum = in.array<uint64_t>();
  const char* bytes = in.array<char>();
  *sum = checksum(bytes, in.integer());
}

const std::map<std::string, void (*)(Call&)> kFunctions = {
    {"project", call_project},   {"add_lora", call_add_lora},     {"screen", call_screen}, {"attend", call_attend},
    {"convolve", call_convolve}, {"delta_rule", call_delta_rule}, {"sum", call_sum},       {"pointwise", call_pointwise},
    {"rowwise", call_rowwise},   {"penalize", call_penalize},     {"sample", call_sample}, {"checksum", call_checksum},
    {"route", call_route},       {"mix", call_mix},               {"project_experts", call_project_experts},
    {"latents", call_latents},
};

}  // namespace
}  // namespace awq

int main() {
  for (awq::Call call; call.receive(); call = {}) {
    awq::kFunctions.at(call.text())(call);
    if (!call.is_used_up()) return 1;
    call.reply();
  }
}
