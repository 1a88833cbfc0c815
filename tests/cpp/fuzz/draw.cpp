// Valid calls, with every option and layout.
#include <algorithm>
#include <cmath>
#include <limits>

#include "records.hpp"
#include "sparsity_drawing.hpp"

namespace heedful::test {
namespace {

constexpr int64_t kMaxTokens = std::numeric_limits<int32_t>::max();

class Drawing : TensorDrawing {
 public:
  using TensorDrawing::TensorDrawing;

  void attention(bool may_be_far) {
    const bool far = may_be_far && !mla_ && dice_.one_in(8);
    const bool has_lists = dice_.one_in(4);
    const bool has_extra_cache = mla_ && dice_.one_in(5);
    const bool has_block_mask = !mla_ && !far && !has_lists && dice_.one_in(5);
    call_.key_lists.slots = has_lists && !far && dice_.one_in(3);
    if (has_block_mask) span_several_squares();
    if (mla_ && dice_.one_in(5)) dim_ = 0;
    if (mla_ && dice_.one_in(5)) choose_records();
    queries();
    if (far) {
      far_cache();
    } else if (call_.key_lists.slots != 0) {
      min_len_k_ = cache_of_slots(call_.args.k, call_.args.v);
    } else {
      cache(dice_.one_in(3));
      const bool may_rotate_all = !has_lists && !has_extra_cache && !has_records();
      if (dim_ > 1 && dice_.one_in(3)) attention_rotary(may_rotate_all);
    }
    SparsityDrawing sparsity(call_, dice_, rows_);
    if (has_lists) sparsity.key_lists(kv_heads_, min_len_k_);
    if (has_extra_cache) sparsity.extra_lists(cache_of_slots(call_.extra_cache.k_rope, call_.extra_cache.kv_latent));
    if (has_block_mask) sparsity.block_mask(batch_, heads_, len_q_, slots_);
    if (call_.key_lists.slots == 0) {
      rules(far);
      if (!mla_ && dice_.one_in(5)) sparsity.key_ranges(far ? kMaxTokens : slots_);
    }
    if (mla_ || dice_.one_in(3)) call_.scoring.scale = {1, dice_.among({0.125, 0.3, -0.2, 0.0})};
    scoring(far);
    factor(call_.scales.q_scale, true);
    factor(call_.scales.out_scale, false);
    cache_scales();
    if (dice_.one_in(4)) {
      call_.scheduling.splits = {1, dice_.among<int64_t>({1, 2, 7, kMaxTokens})};
    } else if (dice_.one_in(5)) {
      integers(call_.scheduling.splits_per_sequence, {batch_}, 1, 5);
    }
    call_.planned = dice_.one_in(4);
  }

  void append_kv() {
    if (dice_.one_in(2)) {
      cache(true);
    } else {
      keys_and_values(call_.args.k, call_.args.v, {2, slots_ + 1}, cache_type_);
      new_tokens_ = {batch_, dice_.between(0, 5)};
      keys_and_values(call_.append.k, call_.append.v, new_tokens_, type_);
      integers(call_.slots, new_tokens_, -1, (2 * slots_) + 1);
      if (dice_.one_in(2)) call_.slots.dtype = HEEDFUL_INT64;
    }
    cache_scales();
    if (dim_ == 1 || dice_.one_in(2)) return;
    rotary_tables(slots_ + 1);
    if (given(call_.slots) || dice_.one_in(2)) integers(call_.rotary.positions_k, new_tokens_, 0, slots_);
  }

  void append_records() {
    choose_records();
    const int64_t slots = cache_of_slots(call_.args.k, call_.args.v);
    new_tokens_ = dice_.one_in(2) ? Sizes{batch_, len_q_} : Sizes{len_q_};
    keys_and_values(call_.append.k, call_.append.v, new_tokens_, type_);
    integers(call_.slots, new_tokens_, -1, slots - 1);
    if (dice_.one_in(2)) call_.slots.dtype = HEEDFUL_INT64;
  }

  void apply_rotary() {
    dim_ += 1;
    tensor(call_.args.q, type_, {batch_, len_q_, heads_, dim_});
    tensor(call_.args.out, type_, {batch_, len_q_, heads_, dim_}).alias_of = dice_.one_in(3) ? &call_.args.q : nullptr;
    rotary_tables(len_q_ + 1);
    if (dice_.one_in(2)) integers(call_.positions, {batch_, len_q_}, 0, len_q_);
  }

  void merge_states() {
    const heedful_dtype type = wide_type();
    const auto state = [&](heedful_tensor& out, heedful_tensor& lse) {
      tensor(out, type, {batch_, len_q_, heads_, dim_});
      tensor(lse, HEEDFUL_FLOAT32, {batch_, len_q_, heads_}).contents =
          several(7, [&] { return dice_.among<double>({-HUGE_VAL, -3, 0, 0.5, 200}); });
    };
    call_.states = dice_.between(1, std::ssize(call_.outs));
    for (int index = 0; index < call_.states; ++index) state(call_.outs[index], call_.lses[index]);
    state(call_.args.out, call_.args.lse);
  }

  void pack(std::initializer_list<Operand> operands) {
    const bool queries = *operands.begin() == kQ;
    const int64_t offset = dice_.one_in(2) ? 0 : size_up_to(9, 260);
    const Sizes tokens{batch_, queries ? len_q_ : slots_};
    if (queries) {
      tensor(call_.args.q, type_, tokens + Sizes{kv_heads_, dim_});
    } else {
      keys_and_values(call_.args.k, call_.args.v, tokens, type_);
    }
    for (const Operand operand : operands) {
      packed(operand, kv_heads_, offset, offset + tokens[1]).contents = {dice_.among<double>({0, 200, -200}), -3, 2};
    }
    if (dice_.one_in(2))
      integers(queries ? call_.batching.seqlens_q : call_.batching.seqlens_k, {batch_}, 0, tokens[1]);
    if (dim_ == 1 || dice_.one_in(2)) return;
    rotary_tables(offset + tokens[1] + 1);
    if (dice_.one_in(2)) integers(queries ? call_.rotary.positions_q : call_.rotary.positions_k, tokens, 0, tokens[1]);
  }

  void attention_packed() {
    heads_ = kv_heads_ * dice_.between(1, 2);
    packed(kQ, heads_, len_q_, len_q_);
    for (const Operand operand : {kK, kV}) packed(operand, kv_heads_, slots_, slots_);
    rows_ = {batch_, len_q_};
    results(dice_.one_in(4) ? fp8_type() : wide_type());
    if (dice_.one_in(3)) integers(call_.batching.seqlens_q, {batch_}, 0, len_q_);
    if (dice_.one_in(3)) integers(call_.batching.seqlens_k, {batch_}, 0, slots_);
    rules(false);
    scoring(false);
    factor(call_.scales.out_scale, false);
  }

 private:
  heedful_dtype wide_type() { return dice_.among({HEEDFUL_FLOAT32, HEEDFUL_FLOAT16, HEEDFUL_BFLOAT16}); }
  heedful_dtype fp8_type() { return dice_.among({HEEDFUL_FLOAT8_E4M3, HEEDFUL_FLOAT8_E5M2}); }
  int64_t size_up_to(int64_t usual, int64_t rare) { return dice_.between(0, dice_.one_in(8) ? rare : usual); }
  int64_t head_dim() { return dice_.one_in(2) ? 16 * (1 + size_up_to(1, 5)) : 1 + size_up_to(11, 70); }

  bool has_records() const { return call_.cache_format != HEEDFUL_CACHE_PLAIN; }

  // Records are wide, so there are few of everything else.
  void choose_records() {
    call_.cache_format = dice_.among({HEEDFUL_CACHE_DEEPSEEK_V3_2, HEEDFUL_CACHE_DEEPSEEK_V4});
    dim_ = call_.cache_format == HEEDFUL_CACHE_DEEPSEEK_V4 ? 0 : kRecordRope;
    dim_v_ = kRecordLatent;
    type_ = wide_type();
    heads_ = dice_.between(1, 2);
    len_q_ = dice_.between(0, 3);
    slots_ = dice_.between(0, 20);
  }

  void span_several_squares() {
    slots_ = dice_.between(0, 200);
    if (!dice_.one_in(8)) return;
    len_q_ = dice_.between(60, 140);
    heads_ = kv_heads_ = dim_v_ = 1;
  }

  // Returns the backing of its exponents.
  Backing& packed(Operand operand, int64_t heads, int64_t length, int64_t capacity) {
    heedful_packed& to = call_.packed[operand];
    to.length = length;
    to.dim = operand == kV ? dim_v_ : dim_;
    const Sizes blocks{batch_, heads, (capacity + kBlockTokens - 1) / kBlockTokens};
    tensor(to.data, HEEDFUL_FLOAT16, blocks + Sizes{kBlockTokens * (std::max(dim_, dim_v_) > 64 ? 128 : 64)}, true);
    return tensor(to.exponents, HEEDFUL_INT32, blocks, true);
  }

  // The leading axes of a tensor with `len` tokens for each sequence, varlen if `offsets` are to be given.
  Sizes tokens(int64_t len, heedful_tensor& offsets, bool varlen) {
    if (!varlen) return {batch_, len};
    tensor(offsets, HEEDFUL_INT32, {batch_ + 1}).contents =
        several(batch_ + 1, [len, start = -len]() mutable { return start += len; });
    return {(batch_ * len) + dice_.between(0, 2)};
  }

  void queries() {
    rows_ = tokens(len_q_, call_.batching.cu_seqlens_q, dice_.one_in(3));
    if (dice_.one_in(3)) integers(call_.batching.seqlens_q, {batch_}, 0, len_q_);
    if (given(call_.batching.cu_seqlens_q)) call_.batching.max_seqlen_q = {1, len_q_};
    if (dim_ != 0) tensor(call_.args.q, type_, rows_ + Sizes{heads_, dim_});
    if (mla_) tensor(call_.q_latent, type_, rows_ + Sizes{heads_, dim_v_});
    const heedful_dtype usual = element_bytes(type_) == 1 ? HEEDFUL_BFLOAT16 : type_;
    results(dice_.among<heedful_dtype>({usual, usual, HEEDFUL_FLOAT32, fp8_type()}));
  }

  void results(heedful_dtype out_type) {
    tensor(call_.args.out, out_type, rows_ + Sizes{heads_, dim_v_});
    if (dice_.one_in(2)) tensor(call_.args.lse, HEEDFUL_FLOAT32, rows_ + Sizes{heads_});
  }

  void keys_and_values(heedful_tensor& k, heedful_tensor& v, const Sizes& tokens, heedful_dtype type) {
    const Sizes leading = mla_ ? tokens : tokens + Sizes{kv_heads_};
    if (dim_ != 0) tensor(k, type, leading + Sizes{dim_});
    tensor(v, type, leading + Sizes{dim_v_});
  }

  // A valid call's records are written later. These bytes are finite in any field, whatever is corrupted.
  void stored_keys(heedful_tensor& k, heedful_tensor& v, const Sizes& tokens) {
    if (!has_records()) return keys_and_values(k, v, tokens, cache_type_);
    const heedful_dtype type = dice_.among({HEEDFUL_UINT8, HEEDFUL_FLOAT8_E4M3});
    tensor(v, type, tokens + Sizes{record_bytes(call_.cache_format)}, true).contents = {0, 1, 1};
    v.strides[0] = (v.strides[0] + dice_.among({0, 0, 4, 576})) * dice_.among({1, 1, 1, -1});
  }

  // Returns how many it has.
  int64_t cache_of_slots(heedful_tensor& k, heedful_tensor& v) {
    const Sizes shape{dice_.between(0, 5), dice_.among<int64_t>({1, 3, 16})};
    stored_keys(k, v, shape);
    return shape[0] * shape[1];
  }

  void cache(bool appends) {
    heedful_batching& batching = call_.batching;
    const bool varlen = !mla_ && dice_.one_in(4);
    const int64_t rows = !varlen && dice_.one_in(3) ? batch_ + 1 : batch_;
    // Sequences may share rows and pages, unless they append to them.
    const auto indices = [&](heedful_tensor& to, const Sizes& shape, int64_t count) {
      appends ? distinct_integers(to, shape, count) : integers(to, shape, 0, count - 1);
    };
    if (rows != batch_) indices(batching.cache_rows, {batch_}, rows);
    Sizes stored = varlen ? tokens(slots_, batching.cu_seqlens_k, true) : Sizes{rows, slots_};
    cache_tokens_ = stored;
    if (!varlen && dice_.one_in(2)) {
      const auto page_size = dice_.among<int64_t>({1, 3, 16, 50});
      const int64_t columns = (slots_ + page_size - 1) / page_size;
      slots_ = columns * page_size;
      stored = {((appends ? rows : 1) * columns) + 1, page_size};
      cache_tokens_ = {rows, slots_};
      indices(batching.page_table, {rows, columns}, stored[0]);
    }
    stored_keys(call_.args.k, call_.args.v, stored);

    const int64_t appended = appends ? dice_.between(0, std::min<int64_t>(slots_, 5)) : 0;
    if (appends) {
      new_tokens_ = tokens(appended, call_.append.cu_seqlens_new, dice_.one_in(3));
      keys_and_values(call_.append.k, call_.append.v, new_tokens_, type_);
    }
    const int64_t min_used = (slots_ - appended) / 3;
    if (appends || dice_.one_in(2)) integers(batching.seqlens_k, {batch_}, min_used, slots_ - appended);
    if (call_.operation != Operation::kAppendKv && dice_.one_in(4)) {
      integers(batching.leftpad_k, {batch_}, 0, min_used);
    }
    min_len_k_ =
        (given(batching.seqlens_k) ? min_used : slots_) + appended - (given(batching.leftpad_k) ? min_used : 0);
  }

  // The longest that there may be, whose slots all share their memory. A window keeps the work small.
  void far_cache() {
    keys_and_values(call_.args.k, call_.args.v, {batch_, 1}, cache_type_);
    for (heedful_tensor* cache : {&call_.args.k, &call_.args.v}) {
      cache->shape[1] = kMaxTokens;
      cache->strides[1] = 0;
    }
    integers(call_.batching.seqlens_k, {batch_}, kMaxTokens - dice_.among({0, 200}), kMaxTokens);
    if (dice_.one_in(2)) integers(call_.batching.leftpad_k, {batch_}, kMaxTokens - 500, kMaxTokens - 200);
    min_len_k_ = given(call_.batching.leftpad_k) ? 0 : kMaxTokens - 200;
  }

  void rotary_tables(int64_t positions) {
    const Sizes shape{positions, dice_.between(1, dim_ / 2)};
    const heedful_dtype type = element_bytes(type_) == 1 || dice_.one_in(2) ? HEEDFUL_FLOAT32 : type_;
    tensor(call_.rotary.cos, type, shape);
    tensor(call_.rotary.sin, type, shape);
    call_.rotary.interleaved = dice_.one_in(2);
  }

  void attention_rotary(bool may_rotate_all) {
    heedful_rotary& rotary = call_.rotary;
    rotary_tables(slots_ + 1);
    rotary.keys = may_rotate_all && dice_.one_in(2) ? HEEDFUL_ROTATE_ALL_KEYS : HEEDFUL_ROTATE_NO_KEYS;
    const bool new_keys = given(call_.append.k) && !dice_.one_in(3);
    if (new_keys) rotary.keys = dice_.among({HEEDFUL_ROTATE_NEW_KEYS, HEEDFUL_ROTATE_DEFAULT});
    if (dice_.one_in(3)) integers(rotary.positions_q, rows_, 0, slots_);
    if (rotary.keys != HEEDFUL_ROTATE_NO_KEYS && dice_.one_in(3)) {
      integers(rotary.positions_k, new_keys ? new_tokens_ : cache_tokens_, 0, slots_);
    }
  }

  void rules(bool far) {
    heedful_masking& masking = call_.masking;
    masking.causal = dice_.one_in(2);
    if (far || dice_.one_in(3)) masking.window_left = {1, size_up_to(20, 300)};
    if (dice_.one_in(4)) masking.window_right = {1, dice_.among<int64_t>({0, 9, kMaxTokens - 1})};
    if (mla_) return;
    masking.align = !far && dice_.one_in(4) ? HEEDFUL_ALIGN_START : HEEDFUL_ALIGN_END;
    if (dice_.one_in(3)) masking.sink_tokens = dice_.between(0, 9);
    if (dice_.one_in(6)) masking.chunk = {1, dice_.among<int64_t>({1, 7, 64, kMaxTokens - 1})};
  }

  void scoring(bool far) {
    heedful_masking& masking = call_.masking;
    if (dice_.one_in(5)) tensor(call_.scoring.sink_logits, wide_type(), {heads_});
    if (mla_) return;
    if (dice_.one_in(5)) call_.scoring.softcap = {1, dice_.among({0.5, 30.0})};
    if (given(call_.key_lists.indices)) return;
    if (dice_.one_in(6)) tensor(masking.tree_mask, HEEDFUL_BOOL, {batch_, len_q_, len_q_});
    if (far) return;
    const auto per_score = [&] {
      return Sizes{dice_.among({batch_, {1}}), dice_.among({heads_, {1}}), dice_.among({len_q_, {1}}), slots_};
    };
    if (dice_.one_in(5)) tensor(masking.mask, HEEDFUL_BOOL, per_score());
    if (dice_.one_in(5)) {
      const heedful_dtype type = wide_type();
      tensor(call_.scoring.bias, type, per_score());
    }
    if (dice_.one_in(5)) tensor(call_.scoring.alibi_slopes, HEEDFUL_FLOAT32, {heads_}).contents = {0.25, 0.01, 0.03};
  }

  // Powers of two, so that what an append stores does not depend on the precision of its division.
  void factor(heedful_factor& factor, bool per_head) {
    if (dice_.one_in(5)) {
      factor.number = {1, dice_.among({0.5, 2.0, -1.0})};
    } else if (dice_.one_in(5)) {
      tensor(factor.tensor, HEEDFUL_FLOAT32, per_head ? Sizes{batch_, kv_heads_} : Sizes{}).contents = {2, 0.5, 1};
    }
  }

  void cache_scales() {
    if (!has_records()) factor(call_.scales.k_scale, !mla_);
    if (!mla_) factor(call_.scales.v_scale, true);
  }

  bool mla_ = call_.has_latents();
  int64_t batch_ = dice_.one_in(30) ? 0 : dice_.between(1, 3);
  int64_t len_q_ = size_up_to(4, 40);
  int64_t slots_ = size_up_to(40, 400);
  int64_t kv_heads_ = mla_ ? 1 : dice_.between(1, 3);
  int64_t heads_ = kv_heads_ * (1 + size_up_to(3, 8));
  int64_t dim_ = head_dim();
  int64_t dim_v_ = head_dim();
  heedful_dtype type_ = dice_.one_in(8) ? fp8_type() : wide_type();
  heedful_dtype cache_type_ = element_bytes(type_) == 2 && dice_.one_in(4) ? fp8_type() : type_;
  int64_t min_len_k_ = 0;
  // The token axes of q, of the cache as its rows see it, and of what is appended.
  Sizes rows_;
  Sizes cache_tokens_;
  Sizes new_tokens_;
};

}  // namespace

void draw(Call& call, Dice& dice, Call::Health health) {
  using enum Operation;
  call.operation = dice.one_in(2) ? kAttention : dice.among({kMla, kMla, kAppendKv, kApplyRotary, kMergeStates});
  if (dice.one_in(7)) call.operation = dice.among({kPackQ, kPackKv, kAttentionPacked});
  if (dice.one_in(30)) call.operation = kAppendRecords;
  Drawing drawing(call, dice);
  switch (call.operation) {
    case kAppendKv: return drawing.append_kv();
    case kAppendRecords: return drawing.append_records();
    case kApplyRotary: return drawing.apply_rotary();
    case kMergeStates: return drawing.merge_states();
    case kPackQ: return drawing.pack({kQ});
    case kPackKv: return drawing.pack({kK, kV});
    case kAttentionPacked: return drawing.attention_packed();
    // Corrupting the window of a far cache would leave hours of work.
    default: return drawing.attention(health == Call::Health::kValid);
  }
}

}  // namespace heedful::test
