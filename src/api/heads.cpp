// Checks of the tensors that hold a vector for each token and head.
#include "api/options.hpp"

namespace heedful::api {
namespace {

using core::kLargestDim;

void check_fits_cache(const TensorArgument& tokens, const TensorArgument& cache) {
  if (tokens.heads() != cache.heads() || tokens.size(-1) != cache.size(-1)) {
    tokens.refuse_shape("the [..., ", cache.inner_axes(), "] of ", cache.name(), ", which is ", cache.shape());
  }
}

void check_fit_caches(const NewTokens& tokens, const TensorArgument& k_cache, const TensorArgument& v_cache) {
  check_fits_cache(tokens.k, k_cache);
  check_fits_cache(tokens.v, v_cache);
  const bool quantises = core::is_fp8(k_cache.dtype()) && !core::is_fp8(tokens.k.dtype());
  if (!quantises) tokens.k.require_type_of(k_cache);
}

}  // namespace

void check_head_axes(const TensorArgument& tensor) {
  tensor.require_type(kFloats);
  if (!tensor.is_batched() && !tensor.is_varlen()) {
    tensor.refuse_shape("[batch, len, ", tensor.inner_axes(), "], or varlen [tokens, ", tensor.inner_axes(), "]");
  }
  if (tensor.heads() == 0 || tensor.size(-1) == 0) tensor.refuse_shape("at least one head, and a dim of at least 1");
}

void check_heads(const TensorArgument& tensor) {
  check_head_axes(tensor);
  if (tensor.size(-1) > kLargestDim) {
    tensor.refuse(HEEDFUL_UNSUPPORTED, "got a head dim of ", tensor.size(-1), "; the limit is ", kLargestDim);
  }
}

void check_token_count(const TensorArgument& tensor) {
  if (int64_t{tensor.outers()} * tensor.tokens() > core::kMaxTokens) {
    tensor.refuse_shape("at most ", core::kMaxTokens, " (2^31 - 1) tokens in all, the limit of one call");
  }
}

void check_pair(const TensorArgument& first, const TensorArgument& second) {
  check_heads(first);
  check_heads(second);
  second.require_type_of(first);
  second.require_shape(first.shape().with_last(second.size(-1)), "the shape of ", first.name(), ", with any dim");
}

void check_keys_fit_queries(const TensorArgument& k, const TensorArgument& q) {
  k.require_type(kFloats);
  if (k.dtype() != q.dtype() && !(core::is_16_bit(q.dtype()) && core::is_fp8(k.dtype()))) {
    k.refuse_type(core::name_of(q.dtype()), ", the type of ", q.name(), " (or FP8, under a 16-bit ", q.name(), ")");
  }
  check_heads(k);
  if (k.size(-1) != q.size(-1)) k.refuse_shape("a head dim of ", q.size(-1), ", as in ", q.name());
  if (q.heads() % k.heads() != 0) {
    k.refuse(HEEDFUL_INVALID_ARGUMENT, "got ", k.heads(), " KV heads; the ", q.heads(), " heads of ", q.name(),
             " must be a multiple of that");
  }
}

core::HeadTensor read_lse(const TensorArgument& lse, const TensorArgument& out) {
  lse.require_type({core::DType::kFloat32});
  lse.require_shape(out.shape().less_last(1), "the output's shape less its last axis");
  return lse.lse_tensor();
}

NewTokens read_new_tokens(const CallMemory& memory, const heedful_append& append, const TensorArgument& k_cache,
                          const TensorArgument& v_cache) {
  const NewTokens tokens{{"append.k", append.k}, {"append.v", append.v}};
  check_pair(tokens.k, tokens.v);
  check_token_count(tokens.k);
  check_fit_caches(tokens, k_cache, v_cache);
  memory.read(tokens.k);
  memory.read(tokens.v);
  return tokens;
}

NewTokens read_new_tokens(const CallMemory& memory, const heedful_mla_append& append, const LatentPair& cache,
                          core::DType format) {
  const LatentPair pair({"append.latent", append.latent}, {"append.rope", append.rope}, HeadAxis::kAbsent);
  const NewTokens tokens{pair.rope, pair.latent};
  pair.check();
  check_token_count(tokens.k);
  if (format == core::DType::kAbsent) {
    pair.require_rope(cache.has_rope, "k_rope");
    check_fit_caches(tokens, cache.rope, cache.latent);
  } else {
    check_fit_records(pair, format);
  }
  memory.read(tokens.k);
  memory.read(tokens.v);
  return tokens;
}

}  // namespace heedful::api
