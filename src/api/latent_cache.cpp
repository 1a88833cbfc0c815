#include "api/latent_cache.hpp"

#include "api/options.hpp"
#include "core/records.hpp"

namespace heedful::api {

using core::DType;

LatentPair::LatentPair(Named latent_tensor, Named rope_tensor, HeadAxis head_axis)
    : rope_name(rope_tensor.name),
      has_rope(is_given(rope_tensor.tensor)),
      latent(latent_tensor.name, latent_tensor.tensor, head_axis),
      rope(has_rope ? TensorArgument(rope_name, rope_tensor.tensor, head_axis) : latent) {}

void LatentPair::check() const { check_pair(latent, rope); }

void LatentPair::require_rope(bool is_wanted, Name model) const {
  if (has_rope == is_wanted) return;
  core::fail(HEEDFUL_INVALID_ARGUMENT, rope_name, has_rope ? ": has no use with this " : ": is absent, but this ",
             model, has_rope ? "; leave it out (None)" : " needs it");
}

DType read_cache_format(int64_t format) {
  switch (format) {
    case HEEDFUL_CACHE_PLAIN: return DType::kAbsent;
    case HEEDFUL_CACHE_DEEPSEEK_V3_2: return DType::kDeepSeekV32;
    case HEEDFUL_CACHE_DEEPSEEK_V4: return DType::kDeepSeekV4;
    default: core::fail(HEEDFUL_INVALID_ARGUMENT, "cache_format: got ", format, "; expected a HEEDFUL_CACHE_ constant");
  }
}

void check_fit_records(const LatentPair& tokens, DType format) {
  const int32_t rope = core::RecordFormat::of(format).rope_channels();
  tokens.latent.require_type(kWideFloats);
  if (tokens.latent.size(-1) != core::kRecordLatent) {
    tokens.latent.refuse_shape("a dim of ", core::kRecordLatent, ", as in a record of ", core::name_of(format));
  }
  tokens.require_rope(rope != 0, "cache_format");
  if (tokens.rope_dim() != rope)
    tokens.rope.refuse_shape("a dim of ", rope, ", as in a record of ", core::name_of(format));
}

core::HeadTensor read_records(const TensorArgument& records, DType format) {
  const auto layout = core::RecordFormat::of(format);
  records.require_type({DType::kUInt8, DType::kE4M3});
  if (records.rank() != 3 || records.size(-1) != layout.bytes) {
    records.refuse_shape("[pages, page_size, ", layout.bytes, "], for records of ", core::name_of(format));
  }
  core::HeadTensor view = records.head_tensor();
  view.dtype = format;
  if (layout.has_scales_apart()) {
    if (!records.empty() && view.tokens > 1 && view.token_stride != layout.bytes) {
      records.refuse(HEEDFUL_INVALID_LAYOUT, "got strides ", records.strides(), "; a page of ", core::name_of(format),
                     " has no gaps");
    }
    view.token_stride = layout.slot_bytes;
  } else if ((records.first_byte() | static_cast<uintptr_t>(view.outer_stride | view.token_stride)) % sizeof(float) !=
             0) {
    records.refuse(HEEDFUL_INVALID_LAYOUT, "got the address ", records.data(), " and strides ", records.strides(),
                   "; a record of ", core::name_of(format), " starts at a multiple of 4 bytes");
  }
  return view;
}

LatentViews read_latent_cache(const LatentPair& cache, const LatentPair& queries, DType format) {
  if (format != DType::kAbsent) {
    check_fit_records(queries, format);
    cache.require_rope(false, "cache_format");
    const core::HeadTensor records = read_records(cache.latent, format);
    return {records, records};
  }
  if (cache.latent.dtype() == DType::kUInt8) cache.latent.refuse_type("floats; records need a cache_format");
  cache.require_rope(queries.has_rope, "q_rope");
  for (const TensorArgument* part : {&cache.latent, &cache.rope}) {
    part->require_rank(3, "[batch, slots, dim], or [pages, page_size, dim] with page_table: it has no head axis");
  }
  check_keys_fit_queries(cache.latent, queries.latent);
  cache.check();
  check_keys_fit_queries(cache.rope, queries.rope);
  return {cache.rope.head_tensor(), cache.latent.head_tensor()};
}

}  // namespace heedful::api
