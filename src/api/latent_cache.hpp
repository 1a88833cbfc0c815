// MLA's tensors, which come as a latent and a rope part, or as records.
#pragma once

#include <cstdint>

#include "api/tensor_argument.hpp"
#include "core/problem.hpp"

namespace heedful::api {

// Queries, new tokens, or a cache. Where there is no tensor for the rope part, `rope` is `latent` again.
struct LatentPair {
  struct Named {
    const char* name;
    const heedful_tensor& tensor;
  };

  LatentPair(Named latent_tensor, Named rope_tensor, HeadAxis head_axis);

  // Checks two parts of plain numbers against each other.
  void check() const;
  // `model` names what decides whether there is a rope part.
  void require_rope(bool is_wanted, Name model) const;
  int32_t rope_dim() const { return has_rope ? rope.size(-1) : 0; }

  const char* rope_name;
  bool has_rope;
  TensorArgument latent;
  TensorArgument rope;
};

// Returns the type that stands for the format, or kAbsent for plain numbers.
core::DType read_cache_format(int64_t format);

// Checks that queries or new tokens have the widths of a record.
void check_fit_records(const LatentPair& tokens, core::DType format);
core::HeadTensor read_records(const TensorArgument& records, core::DType format);

// A cache in the roles that it has in core::Problem.
struct LatentViews {
  core::HeadTensor k;
  core::HeadTensor v;
};

LatentViews read_latent_cache(const LatentPair& cache, const LatentPair& queries, core::DType format);

}  // namespace heedful::api
