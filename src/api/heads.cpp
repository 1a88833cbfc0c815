// Checks of the tensors that hold a vector for each token and head.
#include "api/options.hpp"

namespace heedful::api {
namespace {

constexpr int32_t kLargestDim = 512;

void check_fits_cache(const TensorArgument& tokens, const TensorArgument& cache) {
  if (tokens.size(-2) != cache.size(-2) || tokens.size(-1) != cache.size(-1)) {
    tokens.refuse_shape("[..., ", cache.size(-2), ", ", cache.size(-1), "]: the heads and dim of ", cache.name());
  }
}

}  // namespace

void check_heads(const TensorArgument& tensor) {
  tensor.require_type(kFloats);
  tensor.require_rank(3, 4, "[batch, len, heads, dim], or packed [tokens, heads, dim]");
  if (tensor.size(-2) == 0 || tensor.size(-1) == 0) tensor.refuse_shape("at least one head, and a dim of at least 1");
  if (tensor.size(-1) > kLargestDim) {
    tensor.refuse(HEEDFUL_UNSUPPORTED, "got a head dim of ", tensor.size(-1), "; the limit is ", kLargestDim);
  }
}

void check_token_count(const TensorArgument& tensor) {
  if (int64_t{tensor.size(-4)} * tensor.size(-3) > core::kMaxTokens) {
    tensor.refuse_shape("at most ", core::kMaxTokens, " (2^31 - 1) tokens in all, the limit of one call");
  }
}

void check_keys_and_values(const TensorArgument& k, const TensorArgument& v) {
  check_heads(k);
  check_heads(v);
  v.require_type_of(k);
  v.require_shape(k.shape().with_last(v.size(-1)), "the keys' shape, with any dim");
}

core::HeadTensor read_lse(const TensorArgument& lse, const TensorArgument& out) {
  lse.require_type({core::DType::kFloat32});
  lse.require_shape(out.shape().less_last(1), "the output's shape less its last axis");
  return lse.lse_tensor();
}

NewTokens read_new_tokens(const CallMemory& memory, const heedful_append& append, const TensorArgument& k_cache,
                          const TensorArgument& v_cache) {
  const NewTokens tokens{{"append.k", append.k}, {"append.v", append.v}};
  check_keys_and_values(tokens.k, tokens.v);
  check_token_count(tokens.k);
  check_fits_cache(tokens.k, k_cache);
  check_fits_cache(tokens.v, v_cache);
  const bool quantises = core::is_fp8(k_cache.dtype()) && !core::is_fp8(tokens.k.dtype());
  if (!quantises) tokens.k.require_type_of(k_cache);
  memory.read(tokens.k);
  memory.read(tokens.v);
  return tokens;
}

}  // namespace heedful::api
