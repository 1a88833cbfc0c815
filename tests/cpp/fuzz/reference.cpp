// docs/semantics.md in FP64, straight from a call's descriptors.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "call.hpp"
#include "records.hpp"
#include "visibility.hpp"

namespace heedful::test {
namespace {

double factor_at(const heedful_factor& factor, int64_t sequence, int64_t head) {
  if (given(factor.tensor)) return at(factor.tensor, {sequence, head});
  return factor.number.present != 0 ? factor.number.value : 1;
}

double dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// A sequence's tokens.
struct Span {
  Span(const heedful_tensor& offsets, int64_t sequence, int64_t tokens)
      : outer(given(offsets) ? 0 : sequence),
        start(integer_or(offsets, {sequence}, 0)),
        count(integer_or(offsets, {sequence + 1}, tokens) - start) {}

  Token operator[](int64_t index) const {
    if (index < 0 || index >= count) throw std::out_of_range("it accepted a length out of range");
    return {outer, start + index};
  }

  int64_t outer;
  int64_t start;
  int64_t count;
};

struct Sequence {
  int64_t index;
  Span rows;
  Span slots;
  int64_t len_q;
  int64_t leftpad;
  int64_t len_k;
};

// As stored, but for a record's scales and for rotary.
struct KeyAndValue {
  Row k;
  Row v;
};

// A value, and its score or LSE.
struct Term {
  double score;
  Row value;
};

class Reference {
 public:
  Reference(const Call& done, Call& call) : done_(done), call_(call) {}

  void attend() const {
    const int64_t batch = batch_of(queries_, batching_.cu_seqlens_q);
    if (appends_) append_to_sequences(batch);
    for (int64_t index = 0; index < batch; ++index) {
      const Sequence sequence = resolve(index);
      for (int64_t head = 0; head < axis_size(queries_, -2); ++head) {
        for (int64_t query = 0; query < std::max(sequence.rows.count, sequence.len_q); ++query) {
          expect_row(sequence.rows[query], head, query < sequence.len_q ? terms(sequence, query, head) : Terms{});
        }
      }
    }
    const int64_t tokens = tokens_in(queries_);
    for (int64_t token = integer_or(batching_.cu_seqlens_q, {batch}, tokens); token < tokens; ++token) {
      for (int64_t head = 0; head < axis_size(queries_, -2); ++head) expect_row({0, token}, head, {});
    }
  }

  void append_kv() const {
    if (!given(call_.slots)) return append_to_sequences(batch_of(call_.append.k, call_.append.cu_seqlens_new));
    for (const Token token : tokens_of(call_.append.v)) {
      const int64_t slot = integer_or(call_.slots, {token.outer, token.index}, 0);
      if (slot != -1) append(token.outer, token, slot_in(args_.v, slot), 0);
    }
  }

  void apply_rotary() const {
    for (const Token token : tokens_of(args_.q)) {
      const int64_t position = integer_or(call_.positions, {token.outer, token.index}, token.index);
      for (int64_t head = 0; head < axis_size(args_.q, -2); ++head) {
        write(args_.out, token, head, rotated(read(args_.q, token, head), position), 1);
      }
    }
  }

  void merge_states() const {
    for (const Token token : tokens_of(args_.out)) {
      for (int64_t head = 0; head < axis_size(args_.out, -2); ++head) {
        Terms states;
        for (int index = 0; index < call_.states; ++index) {
          states.push_back(
              {at(call_.lses[index], {token.outer, token.index, head}), read(call_.outs[index], token, head)});
        }
        expect_row(token, head, states);
      }
    }
  }

  void pack(Operand operand, const heedful_tensor& source) const {
    const heedful_packed& packed = call_.packed[operand];
    const heedful_tensor& lengths = operand == kQ ? batching_.seqlens_q : batching_.seqlens_k;
    const heedful_tensor& positions = operand == kQ ? rotary_.positions_q : rotary_.positions_k;
    const auto row_at = [&](Token to, int64_t head) {
      if (to.index < packed.length)
        return read_packed(packed, operand, to, head, axis_size(packed.data, -1) / kBlockTokens);
      const Token from{to.outer, to.index - packed.length};
      if (operand == kV || !given(rotary_.cos)) return read(source, from, head);
      return read_rotated(source, from, head, integer_or(positions, {from.outer, from.index}, to.index));
    };
    const int64_t heads = axis_size(source, -2);
    for (int64_t flat_head = 0; flat_head < source.shape[0] * heads; ++flat_head) {
      const int64_t outer = flat_head / heads;
      const int64_t length = integer_or(lengths, {outer}, tokens_in(source));
      if (length < 0 || length > tokens_in(source)) throw std::out_of_range("it accepted a length out of range");
      const int64_t end = packed.length + tokens_in(source);
      for (int64_t first = packed.length / kBlockTokens * kBlockTokens; first < end; first += kBlockTokens) {
        std::vector<Row> rows;
        for (int64_t token = first; token < std::min(first + kBlockTokens, packed.length + length); ++token) {
          rows.push_back(row_at({outer, token}, flat_head % heads));
        }
        write_block(packed, operand, {outer, first}, flat_head % heads, rows);
      }
    }
  }

 private:
  using Terms = std::vector<Term>;

  bool has_heads(const heedful_tensor& tensor) const {
    return !mla_ || &tensor == &call_.q_latent || &tensor == &args_.q;
  }
  int64_t tokens_in(const heedful_tensor& tensor) const { return axis_size(tensor, has_heads(tensor) ? -3 : -2); }
  int64_t kv_heads() const { return mla_ ? 1 : axis_size(args_.k, -2); }
  const heedful_factor& v_scale() const { return mla_ ? call_.scales.k_scale : call_.scales.v_scale; }

  static int64_t batch_of(const heedful_tensor& tensor, const heedful_tensor& offsets) {
    return given(offsets) ? offsets.shape[0] - 1 : tensor.shape[0];
  }

  int64_t slots_in(const heedful_tensor& tensor) const {
    return axis_size(tensor, has_heads(tensor) ? -4 : -3) * tokens_in(tensor);
  }

  Token slot_in(const heedful_tensor& tensor, int64_t slot) const {
    if (slot < 0 || slot >= slots_in(tensor)) throw std::out_of_range("it accepted a slot out of range");
    return {slot / tokens_in(tensor), slot % tokens_in(tensor)};
  }

  std::vector<Token> tokens_of(const heedful_tensor& tensor) const {
    std::vector<Token> tokens(slots_in(tensor));
    for (int64_t slot = 0; slot < std::ssize(tokens); ++slot) tokens[slot] = slot_in(tensor, slot);
    return tokens;
  }

  std::byte* element(const heedful_tensor& tensor, Token token, int64_t head, int64_t channel) const {
    return has_heads(tensor) ? address(tensor, {token.outer, token.index, head, channel})
                             : address(tensor, {token.outer, token.index, channel});
  }

  Row read(const heedful_tensor& tensor, Token token, int64_t head) const {
    Row row(given(tensor) ? axis_size(tensor, -1) : 0);
    for (int channel = 0; channel < std::ssize(row); ++channel) {
      row[channel] = decode(tensor.dtype, element(tensor, token, head, channel));
    }
    return row;
  }

  void write(const heedful_tensor& tensor, Token token, int64_t head, const Row& row, double divisor) const {
    for (int channel = 0; channel < std::ssize(row); ++channel) {
      encode(tensor.dtype, row[channel] / divisor, element(tensor, token, head, channel));
    }
  }

  Row rotated(Row row, int64_t position) const {
    const int64_t pairs = axis_size(rotary_.cos, -1);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      double& first = row[rotary_.interleaved != 0 ? 2 * pair : pair];
      double& second = row[rotary_.interleaved != 0 ? (2 * pair) + 1 : pair + pairs];
      const double cos = at(rotary_.cos, {position, pair});
      const double sin = at(rotary_.sin, {position, pair});
      const double new_first = (first * cos) - (second * sin);
      second = (first * sin) + (second * cos);
      first = new_first;
    }
    return row;
  }

  Row read_rotated(const heedful_tensor& tensor, Token token, int64_t head, int64_t position) const {
    Row row = rotated(read(tensor, token, head), position);
    for (double& value : row) value = rounded(tensor.dtype, value);
    return row;
  }

  bool rotates(int32_t keys) const {
    const int32_t usual = appends_ ? HEEDFUL_ROTATE_NEW_KEYS : HEEDFUL_ROTATE_ALL_KEYS;
    return given(rotary_.cos) && keys == (rotary_.keys == HEEDFUL_ROTATE_DEFAULT ? usual : rotary_.keys);
  }

  Span slots_of(int64_t sequence) const {
    const int64_t columns = axis_size(batching_.page_table, -1);
    Span slots(batching_.cu_seqlens_k, sequence, tokens_in(args_.v) * columns);
    slots.outer = integer_or(batching_.cache_rows, {sequence}, slots.outer);
    return slots;
  }

  Token stored_at(Token slot) const {
    if (!given(batching_.page_table)) return slot;
    const int64_t page_size = tokens_in(args_.v);
    return {integer_or(batching_.page_table, {slot.outer, slot.index / page_size}, 0), slot.index % page_size};
  }

  Span new_tokens_of(int64_t sequence) const {
    return {call_.append.cu_seqlens_new, sequence, appends_ ? tokens_in(call_.append.v) : 0};
  }

  void append(int64_t sequence, Token from, Token to, int64_t slot) const {
    for (int64_t head = 0; head < kv_heads(); ++head) {
      Row key = read(call_.append.k, from, head);
      if (rotates(HEEDFUL_ROTATE_NEW_KEYS)) {
        key = rotated(key, integer_or(rotary_.positions_k, {from.outer, from.index}, slot));
      }
      Row value = read(call_.append.v, from, head);
      if (format_ == HEEDFUL_CACHE_PLAIN) {
        write(args_.k, to, head, key, factor_at(call_.scales.k_scale, sequence, head));
        write(args_.v, to, head, value, factor_at(v_scale(), sequence, head));
      } else {
        value.insert(value.end(), key.begin(), key.end());
        const Record record(args_.v, format_, to);
        record.write(value);
        record.take_pad_from({done_.args.v, format_, to});
      }
    }
  }

  void append_to_sequences(int64_t batch) const {
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      if (integer_or(batching_.seqlens_q, {sequence}, 1) == 0) continue;
      const Span tokens = new_tokens_of(sequence);
      for (int64_t token = 0; token < tokens.count; ++token) {
        const int64_t slot = integer_or(batching_.seqlens_k, {sequence}, 0) + token;
        append(sequence, tokens[token], stored_at(slots_of(sequence)[slot]), slot);
      }
    }
  }

  Sequence resolve(int64_t index) const {
    const Span rows(batching_.cu_seqlens_q, index, tokens_in(queries_));
    const Span slots = slots_of(index);
    const int64_t leftpad = integer_or(batching_.leftpad_k, {index}, 0);
    const int64_t filled = integer_or(batching_.seqlens_k, {index}, slots.count) + new_tokens_of(index).count;
    return {index, rows, slots, integer_or(batching_.seqlens_q, {index}, rows.count), leftpad, filled - leftpad};
  }

  KeyAndValue load(const heedful_tensor& k, const heedful_tensor& v, Token token, int64_t head) const {
    if (format_ == HEEDFUL_CACHE_PLAIN) return {read(k, token, head), read(v, token, head)};
    const Row channels = Record(v, format_, token).read(queries_.dtype);
    return {{channels.begin() + kRecordLatent, channels.end()}, {channels.begin(), channels.begin() + kRecordLatent}};
  }

  KeyAndValue load(const Sequence& sequence, int64_t key, int64_t head) const {
    if (lists_slots(call_)) return load(args_.k, args_.v, slot_in(args_.v, key), head);
    const Token slot = sequence.slots[sequence.leftpad + key];
    KeyAndValue loaded = load(args_.k, args_.v, stored_at(slot), head);
    if (rotates(HEEDFUL_ROTATE_ALL_KEYS)) {
      const int64_t position = integer_or(rotary_.positions_k, {slot.outer, slot.index}, sequence.leftpad + key);
      loaded.k = read_rotated(args_.k, stored_at(slot), head, position);
    }
    return loaded;
  }

  Terms terms(const Sequence& sequence, int64_t query, int64_t head) const {
    const int64_t kv_head = head / (axis_size(queries_, -2) / kv_heads());
    const auto factor = [&](const heedful_factor& scale) { return factor_at(scale, sequence.index, kv_head); };
    const int64_t at_end = query + sequence.len_k - sequence.len_q;
    const int64_t position = call_.masking.align == HEEDFUL_ALIGN_START ? query : at_end;
    const Token row = sequence.rows[query];
    const int64_t rotary_position =
        integer_or(rotary_.positions_q, {row.outer, row.index}, std::max(sequence.leftpad + at_end, {}));
    const Row q = given(rotary_.cos) ? read_rotated(args_.q, row, head, rotary_position) : read(args_.q, row, head);
    const Row q_latent = mla_ ? read(call_.q_latent, row, head) : Row{};
    const double scale = call_.scoring.scale.present != 0 ? call_.scoring.scale.value : 1 / std::sqrt(q.size());

    Terms terms;
    const auto add_term = [&](int64_t key, KeyAndValue loaded) {
      auto& [k, v] = loaded;
      double score =
          (dot(q, k) + dot(q_latent, v)) * scale * factor(call_.scales.q_scale) * factor(call_.scales.k_scale);
      if (scoring_.softcap.present != 0) score = scoring_.softcap.value * std::tanh(score / scoring_.softcap.value);
      if (given(scoring_.alibi_slopes)) {
        score -= at(scoring_.alibi_slopes, {sequence.index, head}) * static_cast<double>(std::abs(position - key));
      }
      if (given(scoring_.bias)) score += at(scoring_.bias, {sequence.index, head, query, key});
      const double v_factor = factor(v_scale()) * factor(call_.scales.out_scale);
      for (double& value : v) value *= v_factor;
      terms.push_back({score, std::move(v)});
    };
    const int64_t len_k = lists_slots(call_) ? slots_in(args_.v) : sequence.len_k;
    const Query asker{sequence.index, query, row, head, kv_head, position, sequence.len_q, len_k};
    for (const int64_t key : visible_keys(call_, asker)) add_term(key, load(sequence, key, kv_head));
    if (const heedful_extra_cache& extra = call_.extra_cache; given(extra.indices)) {
      for (const int64_t slot : extra_slots(call_, asker, slots_in(extra.kv_latent))) {
        add_term(slot, load(extra.k_rope, extra.kv_latent, slot_in(extra.kv_latent, slot), 0));
      }
    }
    return terms;
  }

  void expect_row(Token row, int64_t head, const Terms& terms) const {
    const double sink = given(scoring_.sink_logits) ? at(scoring_.sink_logits, {head}) : -HUGE_VAL;
    double largest = std::max(sink, -1e300);
    for (const Term& term : terms) largest = std::max(largest, term.score);
    double total = std::exp(sink - largest);
    Row acc(axis_size(args_.out, -1));
    Row sizes(acc.size());
    for (const Term& term : terms) {
      const double weight = std::exp(term.score - largest);
      total += weight;
      for (size_t channel = 0; channel < acc.size(); ++channel) {
        acc[channel] += weight * term.value[channel];
        sizes[channel] += weight * std::abs(term.value[channel]);
      }
    }
    // P may be rounded to BF16, unless the data is finer than that.
    const bool coarse = given(queries_) && queries_.dtype != HEEDFUL_FLOAT32 && queries_.dtype != HEEDFUL_FLOAT16;
    const double inverse = total == 0 ? 0 : 1 / total;
    for (int channel = 0; channel < std::ssize(acc); ++channel) {
      const double slack = (((coarse ? 0x1p-8 : 0) + 1e-4) * sizes[channel] * inverse) + (terms.empty() ? 0 : 1e-20);
      expect(&heedful_attention_args::out, {row.outer, row.index, head, channel}, acc[channel] * inverse, slack);
    }
    if (given(args_.lse)) {
      expect(&heedful_attention_args::lse, {row.outer, row.index, head}, largest + std::log(total), 1e-3);
    }
  }

  // A good element is copied, so that in the end the two calls' bytes agree.
  void expect(heedful_tensor heedful_attention_args::* result, Index index, double value, double slack) const {
    const heedful_tensor& got = done_.args.*result;
    const double stored = at(got, index);
    const bool good = rounded(got.dtype, value - slack) <= stored && stored <= rounded(got.dtype, value + slack);
    if (!good) throw std::runtime_error("it gave " + std::to_string(stored) + " for " + std::to_string(value));
    std::memcpy(address(args_.*result, index), address(got, index), element_bytes(got.dtype));
  }

  const Call& done_;
  const Call& call_;
  const bool mla_ = call_.has_latents();
  const bool appends_ = given(call_.append.v);
  const int64_t format_ = call_.cache_format;
  const heedful_attention_args& args_ = call_.args;
  const heedful_tensor& queries_ = mla_ ? call_.q_latent : args_.q;
  const heedful_batching& batching_ = call_.batching;
  const heedful_rotary& rotary_ = call_.rotary;
  const heedful_scoring& scoring_ = call_.scoring;
};

}  // namespace

void check_result(const Call& done, Call& fresh) {
  if (fresh.operation == Operation::kMla) {  // it has no place for the other rules
    fresh.masking.align = HEEDFUL_ALIGN_END;
    fresh.masking.sink_tokens = 0;
    fresh.masking.chunk = {};
  }
  const Reference reference(done, fresh);
  switch (fresh.operation) {
    case Operation::kAppendKv:
    case Operation::kAppendRecords: reference.append_kv(); break;
    case Operation::kApplyRotary: reference.apply_rotary(); break;
    case Operation::kMergeStates: reference.merge_states(); break;
    case Operation::kPackQ: reference.pack(kQ, fresh.args.q); break;
    case Operation::kPackKv:
      reference.pack(kK, fresh.args.k);
      reference.pack(kV, fresh.args.v);
      break;
    case Operation::kAttentionPacked: {
      const std::array values{unpack(fresh.packed[kQ], kQ, fresh.args.q), unpack(fresh.packed[kK], kK, fresh.args.k),
                              unpack(fresh.packed[kV], kV, fresh.args.v)};
      reference.attend();
      break;
    }
    default: reference.attend();
  }
  if (!done.same_bytes(fresh)) throw std::runtime_error("it wrote a wrong byte, or one that is no result");
}

}  // namespace heedful::test
