// Bindings of attention over the paged cache.
#include "bindings/arguments.h"

namespace awq {
namespace {

void set_rounded_caches(Attention& job, Arguments& args, const Tensor& keys, const Tensor& values, const Tensor& gains, const Tensor& means) {
  const int64_t dim = job.head_dim;
  TORCH_CHECK(dim % 32 == 0 && means.dim() == 3 && means.size(1) > 0, "a rounded cache needs means, and heads of a multiple of 32");
  job.key_statistics = {args.floats(gains, {job.kv_heads, dim}, "key_gains"),
                        args.floats(means, {job.kv_heads, means.size(1), dim}, "key_means"), means.size(1)};
  job.cache_bits = keys.size(3) == dim / 4 + 1 ? 8 : 4;
  const std::array<int64_t, 4> shape{job.kv_heads, keys.size(1), 16, job.cache_bits == 8 ? dim / 4 + 1 : dim / 8 + dim / 32};
  job.key_cache = {const_cast<int32_t*>(args.values<int32_t>(keys, shape, "the key cache"))};
  job.value_cache = {const_cast<int32_t*>(args.values<int32_t>(values, shape, "the value cache"))};
}

// For either kind of job, once it has its `tokens` and `block_size`.
template <class Job>
void set_sequences(Job& job, Arguments& args, int64_t num_blocks, const Tensor& slot_mapping, const Tensor& block_table,
                   const Tensor& seq_lens, const Tensor& query_start_loc) {
  TORCH_CHECK(block_table.dim() == 2, "expected a table [sequences, blocks]");
  const int64_t tokens = job.tokens, seqs = job.seqs = block_table.size(0);
  job.table_width = block_table.size(1);
  job.slot_mapping = args.values<int64_t>(slot_mapping, {tokens}, "slot_mapping");
  job.block_table = args.values<int32_t>(block_table, block_table.sizes(), "block_table");
  job.seq_lens = args.values<int32_t>(seq_lens, {seqs}, "seq_lens");
  job.query_start_loc = args.values<int32_t>(query_start_loc, {seqs + 1}, "query_start_loc");

  TORCH_CHECK(job.query_start_loc[0] == 0 && job.query_start_loc[seqs] == tokens, "query_start_loc does not cover the ", tokens, " tokens");
  check_indices(job.slot_mapping, tokens, num_blocks * job.block_size, "slot");
  for (int64_t seq = 0; seq < seqs; ++seq) {
    const int64_t count = job.query_start_loc[seq + 1] - job.query_start_loc[seq], length = job.seq_lens[seq];
    TORCH_CHECK(count >= 0 && count <= length && length <= job.table_width * job.block_size, "sequence ", seq, " has ", count,
                " of ", length, " tokens, and a table of ", job.table_width, " blocks");
    check_indices(job.block_table + seq * job.table_width, (length + job.block_size - 1) / job.block_size, num_blocks, "block");
  }
}

Tensor paged_attention(const Tensor& query, const Optional& key, const Optional& value, const Optional& query_norm,
                       const Optional& key_norm, double eps, double offset, const Optional& cos, const Optional& sin,
                       const Tensor& key_cache, const Tensor& value_cache, const Tensor& slot_mapping,
                       const Tensor& block_table, const Tensor& seq_lens, const Tensor& query_start_loc,
                       const Optional& sinks, double scale, double softcap, int64_t sliding_window, int64_t chunk_size,
                       const Optional& last_visible, const Optional& key_gains, const Optional& key_means) {
  TORCH_CHECK(key_cache.dim() == 4 && key_cache.numel() > 0 && key_cache.is_contiguous() && value_cache.is_contiguous(),
              "the cache must be contiguous [kv_heads, blocks, block_size, head_dim]");
  TORCH_CHECK(query.dim() == 3, "expected a query [tokens, 1, channels]");
  Arguments args;
  Attention job{};
  const int64_t tokens = job.tokens = query.size(0);
  TORCH_CHECK(key_gains.has_value() == key_means.has_value(), "expected both key_gains and key_means, or neither");
  const int64_t dim = job.head_dim = key_gains ? key_gains->size(-1) : key_cache.size(3);
  TORCH_CHECK(dim > 0, "a head has no channels");
  job.heads = query.size(2) / dim, job.kv_heads = key_cache.size(0);
  job.block_size = key_cache.size(2), job.num_slots = key_cache.size(1) * job.block_size;
  TORCH_CHECK(job.heads > 0 && job.heads % job.kv_heads == 0, job.heads, " heads cannot share ", job.kv_heads, " key heads");
  job.query = args.floats(query, {tokens, 1, job.heads * dim}, "the query");
  TORCH_CHECK(key.has_value() == value.has_value(), "expected both a key and a value, or neither");
  job.key = args.maybe(key, {tokens, 1, job.kv_heads * dim}, "the key");
  job.value = args.maybe(value, {tokens, 1, job.kv_heads * dim}, "the value");
  job.query_norm = args.norm(query_norm, dim, eps, offset), job.key_norm = args.norm(key_norm, dim, eps, offset);
  job.rotary_dim = cos ? cos->size(-1) : 0;
  TORCH_CHECK(job.rotary_dim % 2 == 0 && job.rotary_dim <= dim && cos.has_value() == sin.has_value(), "cos and sin do not fit a head");
  job.cos = args.maybe(cos, {tokens, 1, job.rotary_dim}, "cos"), job.sin = args.maybe(sin, {tokens, 1, job.rotary_dim}, "sin");
  job.sinks = args.maybe(sinks, {job.heads}, "the sinks");
  if (key_gains) {
    set_rounded_caches(job, args, key_cache, value_cache, *key_gains, *key_means);
  } else {
    job.key_cache = strided(key_cache), job.value_cache = args.floats(value_cache, key_cache.sizes(), "the value cache");
    TORCH_CHECK(job.key_cache.type == job.value_cache.type, "the two caches have different dtypes");
  }
  set_sequences(job, args, key_cache.size(1), slot_mapping, block_table, seq_lens, query_start_loc);
  job.last_visible = last_visible ? args.values<int32_t>(*last_visible, {tokens}, "last_visible") : nullptr;
  job.scale = scale, job.softcap = softcap, job.sliding_window = sliding_window, job.chunk_size = chunk_size;

  Tensor out = empty(query.sizes(), query);
  job.result = strided(out);
  attend(job);
  return out;
}

Tensor latent_attention(const Tensor& query, const Tensor& latent, const Tensor& rotary_key, const Tensor& key_weight,
                        const Tensor& value_weight, const Tensor& latent_cache, const Tensor& rotary_cache, const Tensor& slot_mapping,
                        const Tensor& block_table, const Tensor& seq_lens, const Tensor& query_start_loc, double scale) {
  for (const Tensor* cache : {&latent_cache, &rotary_cache})
    TORCH_CHECK(cache->dim() == 4 && cache->numel() > 0 && cache->is_contiguous(), "a cache must be contiguous [1, blocks, block_size, channels]");
  TORCH_CHECK(query.dim() == 3 && key_weight.dim() == 3 && value_weight.dim() == 3 && key_weight.numel() > 0,
              "expected a query [tokens, 1, channels], and a matrix for each head");
  Arguments args;
  LatentAttention job{};
  const int64_t tokens = job.tokens = query.size(0), heads = job.heads = key_weight.size(0), blocks = latent_cache.size(1);
  job.latent_dim = latent_cache.size(3), job.rotary_dim = rotary_cache.size(3), job.block_size = latent_cache.size(2);
  job.key_dim = key_weight.size(1), job.value_dim = value_weight.size(2);
  job.query = args.floats(query, {tokens, 1, heads * (job.key_dim + job.rotary_dim)}, "the query");
  job.latent = args.floats(latent, {tokens, 1, job.latent_dim}, "the latent");
  job.rotary_key = args.floats(rotary_key, {tokens, 1, job.rotary_dim}, "the rotary key");
  job.key_weight = args.floats(key_weight, {heads, job.key_dim, job.latent_dim}, "the key weight");
  job.value_weight = args.floats(value_weight, {heads, job.latent_dim, job.value_dim}, "the value weight");
  job.latent_cache = args.floats(latent_cache, {1, blocks, job.block_size, job.latent_dim}, "the latent cache");
  job.rotary_cache = args.floats(rotary_cache, {1, blocks, job.block_size, job.rotary_dim}, "the rotary cache");
  TORCH_CHECK(job.latent_cache.type == job.rotary_cache.type, "the two caches have different dtypes");
  set_sequences(job, args, blocks, slot_mapping, block_table, seq_lens, query_start_loc);
  job.scale = scale;

  Tensor out = with_width(query, heads * job.value_dim);
  job.result = strided(out);
  attend_to_latents(job);
  return out;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("latent_attention", &latent_attention);
  library.def("paged_attention", &paged_attention);
}

}  // namespace awq
