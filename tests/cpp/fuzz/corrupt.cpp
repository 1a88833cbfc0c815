// The mistakes of a caller. Some leave the call valid. None lies about memory, which no library could survive: a tensor
// is allocated afterwards, as its corrupted description has it.
#include <cmath>
#include <limits>

#include "call.hpp"

namespace heedful::test {
namespace {

template <class Int>
Int odd_number(Dice& dice, Int near) {
  using Limits = std::numeric_limits<Int>;
  constexpr Int kMax32 = std::numeric_limits<int32_t>::max();
  if (dice.one_in(2)) return static_cast<Int>((near % 1000) + dice.among({-2, -1, 1, 2, 17}));
  return dice.among<Int>({0, 1, -1, 513, kMax32, kMax32 - 1, Limits::max() / 64, Limits::max(), Limits::min()});
}

template <class Int>
void corrupt_number(Dice& dice, Int& number) {
  number = odd_number(dice, number);
}

Backing& any_backing(Call& call, Dice& dice) { return call.backings[dice.between(0, std::ssize(call.backings) - 1)]; }

void corrupt_tensor(Call& call, Dice& dice) {
  Backing& backing = any_backing(call, dice);
  heedful_tensor& tensor = *backing.tensor;
  const int64_t axis = dice.between(0, tensor.rank > 0 && tensor.rank <= HEEDFUL_MAX_RANK ? tensor.rank - 1 : 0);
  switch (dice.between(0, 11)) {
    case 0: tensor.dtype = static_cast<heedful_dtype>(dice.between(-1, 10)); break;
    case 1: corrupt_number(dice, tensor.rank); break;
    case 2: tensor.device.kind = dice.among({-1, 2}); break;
    case 3: backing.misaligned = true; break;
    case 4: backing.null = true; break;
    case 5:
      tensor = {};
      backing.null = true;
      break;
    case 6: backing.alias_of = any_backing(call, dice).tensor; break;
    case 7:
    case 8: corrupt_number(dice, tensor.shape[axis]); break;
    default: corrupt_number(dice, tensor.strides[axis]);
  }
}

// Shapes that must agree are corrupted alike, to get past the checks that they do.
void corrupt_size_everywhere(Call& call, Dice& dice) {
  const heedful_tensor& example = *any_backing(call, dice).tensor;
  const int64_t size = example.shape[dice.between(0, 2)];
  const int64_t corrupted = odd_number(dice, size);
  for (const Backing& backing : call.backings) {
    for (int64_t& each : backing.tensor->shape) each = each == size ? corrupted : each;
  }
}

void corrupt_index_data(Call& call, Dice& dice) {
  for (size_t tries = 0; tries < call.backings.size(); ++tries) {
    Backing& backing = any_backing(call, dice);
    if (backing.tensor->dtype != HEEDFUL_INT32 || backing.contents.empty()) continue;
    double& entry = backing.contents[dice.between(0, 3) % std::ssize(backing.contents)];
    entry = odd_number(dice, std::isinf(entry) ? 0 : static_cast<int32_t>(entry));
    return;
  }
}

void corrupt_option(Call& call, Dice& dice) {
  heedful_masking& masking = call.masking;
  heedful_scales& scales = call.scales;
  const int32_t present = dice.among({1, 1, 1, -1, 0});
  heedful_packed& packed = call.packed[dice.between(kQ, kV)];
  if (given(packed.data) && !dice.one_in(3)) {
    corrupt_number(dice, *dice.among({&packed.length, &packed.dim}));
  } else if (dice.one_in(3)) {
    heedful_optional_int* option = dice.among({&call.batching.max_seqlen_q, &call.batching.max_seqlen_k, &masking.chunk,
                                               &masking.window_left, &masking.window_right, &call.scheduling.splits});
    *option = {present, odd_number(dice, option->value)};
  } else if (dice.one_in(2)) {
    heedful_optional_real* option =
        dice.among({&call.scoring.scale, &call.scoring.softcap, &scales.q_scale.number, &scales.k_scale.number,
                    &scales.v_scale.number, &scales.out_scale.number});
    *option = {present, dice.among<double>({0, -3e38, 3e38, 1e39, 1e-38, 1e-50, INFINITY, NAN})};
    call.extreme_factor = true;
  } else if (dice.one_in(4)) {
    corrupt_number(dice, masking.sink_tokens);
  } else {
    corrupt_number(dice,
                   *dice.among({&masking.causal, &masking.align, &call.scoring.accumulate, &call.rotary.interleaved,
                                &call.rotary.keys, &call.scheduling.batch_invariant, &call.scheduling.sm_margin}));
  }
}

void corrupt_sparse_option(Call& call, Dice& dice) {
  heedful_block_mask& mask = call.block_mask;
  heedful_key_lists& lists = call.key_lists;
  if (given(mask.indices) || dice.one_in(10)) {
    corrupt_number(dice, *dice.among({&mask.len_q, &mask.len_k, &mask.block_size}));
  } else if (call.has_latents() && dice.one_in(2)) {
    corrupt_number(dice, call.cache_format);
  } else if (dice.one_in(3)) {
    corrupt_number(dice, lists.slots);
  } else {
    lists.block_size = {1, odd_number(dice, lists.block_size.value)};
  }
}

void corrupt_struct_size(Call& call, Dice& dice) {
  size_t* size = dice.among({&call.args.struct_size, &call.batching.struct_size, &call.masking.struct_size,
                             &call.scoring.struct_size, &call.scales.struct_size, &call.append.struct_size,
                             &call.rotary.struct_size, &call.scheduling.struct_size, &call.key_ranges.struct_size,
                             &call.block_mask.struct_size, &call.key_lists.struct_size, &call.extra_cache.struct_size});
  *size = dice.among<size_t>({0, sizeof(size_t), 21, ~size_t{7}});
}

}  // namespace

void corrupt(Call& call, Dice& dice) {
  for (int mistakes = dice.among({1, 1, 1, 2, 3}); mistakes > 0; --mistakes) {
    const auto mistake =
        dice.among({corrupt_tensor, corrupt_tensor, corrupt_size_everywhere, corrupt_index_data, corrupt_option});
    const auto rare_mistake = dice.among({corrupt_struct_size, corrupt_sparse_option, corrupt_sparse_option});
    (dice.one_in(14) ? rare_mistake : mistake)(call, dice);
  }
}

}  // namespace heedful::test
