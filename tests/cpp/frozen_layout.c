/* heedful.h is strict C99, and no field has moved since it was published: programs built then still run. */
#include <heedful/heedful.h>
#include <stdio.h>
#include <stdlib.h>

static int failures = 0;

static void expect(int holds, const char* claim) {
  if (holds) return;
  fprintf(stderr, "no longer true: %s\n", claim);
  ++failures;
}

#define EXPECT(claim) expect(claim, #claim)
#define AT(type, field, offset) EXPECT(offsetof(heedful_##type, field) == (offset))

int main(void) {
  const heedful_masking masking = HEEDFUL_INIT(heedful_masking);
  EXPECT(masking.struct_size == sizeof masking && masking.causal == 0 && masking.tree_mask.data == NULL);

  /* The last field of each struct in version 0.1. */
  AT(device, index, 4);
  AT(tensor, strides, 64);
  AT(optional_int, value, 8);
  AT(optional_real, value, 8);
  AT(factor, tensor, 16);
  AT(batching, page_table, 664);
  AT(masking, tree_mask, 176);
  AT(scoring, accumulate, 352);
  AT(scales, out_scale, 368);
  AT(append, cu_seqlens_new, 216);
  AT(rotary, positions_k, 328);
  AT(plan, made_for, 24);
  AT(scheduling, plan, 136);
  AT(error_record, words, 0);
  AT(execution, errors, 40);
  AT(attention_args, scheduling, 576);
  AT(explanation, plan_bytes, 144);
  AT(mla_append, cu_seqlens_new, 216);
  AT(mla_decode_args, scheduling, 1040);
  AT(packed, dim, 216);
  AT(pack_q_args, rotary, 440);
  AT(pack_kv_args, rotary, 768);
  AT(attention_packed_args, scoring, 1232);
  AT(append_kv_args, rotary, 344);
  AT(apply_rotary_args, positions, 224);
  AT(merge_states_args, lse, 136);
  AT(backend_info, detail, 36);
  AT(device_info, memory_bytes, 152);

  /* Likewise for the structs that have been added or have grown since. */
  AT(execution, interrupt, 48);
  AT(key_ranges, last_key, 112);
  AT(block_mask, patterns, 344);
  AT(key_lists, slots, 232);
  AT(extra_cache, counts, 320);
  AT(attention_args, key_lists, 600);
  AT(mla_decode_args, cache_format, 1200);
  AT(append_records_args, cache_format, 424);

  /* These have no struct_size, so they can never grow. */
  EXPECT(sizeof(heedful_tensor) == 104);
  EXPECT(sizeof(heedful_optional_int) == 16);
  EXPECT(sizeof(heedful_optional_real) == 16);
  EXPECT(sizeof(heedful_factor) == 120);
  EXPECT(sizeof(heedful_packed) == 224);
  EXPECT(sizeof(heedful_error_record) == 16);
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
