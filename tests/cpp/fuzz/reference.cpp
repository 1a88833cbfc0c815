// docs/semantics.md in FP64, straight from a call's descriptors.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "call.hpp"

namespace heedful::test {
namespace {

using Row = std::vector<double>;

int64_t integer_or(const heedful_tensor& tensor, Index index, int64_t otherwise) {
  return given(tensor) ? static_cast<int64_t>(at(tensor, index)) : otherwise;
}

double factor_at(const heedful_factor& factor, int64_t sequence, int64_t head) {
  if (given(factor.tensor)) return at(factor.tensor, {sequence, head});
  return factor.number.present != 0 ? factor.number.value : 1;
}

double dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

struct Token {
  int64_t outer;
  int64_t index;
};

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

// A value, and its score or LSE.
struct Term {
  double score;
  Row value;
};

Row read_packed(const heedful_packed& packed, Operand operand, Token token, int64_t head, int64_t channels) {
  const int64_t block = token.index / kBlockTokens;
  const double factor = std::exp2(std::clamp(at(packed.exponents, {token.outer, head, block}), -126.0, 126.0));
  Row row(channels);
  for (int64_t channel = 0; channel < channels; ++channel) {
    row[channel] = at(packed.data, {token.outer, head, block, place_in_block(operand, token.index, channel)}) * factor;
  }
  return row;
}

// What follows the rows is zero.
void write_block(const heedful_packed& packed, Operand operand, Token first, int64_t head,
                 const std::vector<Row>& rows) {
  const int64_t block = first.index / kBlockTokens;
  int exponent = -126;
  for (const Row& row : rows) {
    for (const double value : row) exponent = value == 0 ? exponent : std::max(exponent, std::ilogb(value) - 1);
  }
  encode(HEEDFUL_INT32, exponent, address(packed.exponents, {first.outer, head, block}));
  std::byte* data = address(packed.data, {first.outer, head, block, 0});
  std::memset(data, 0, axis_size(packed.data, -1) * 2);
  for (int64_t token = 0; token < std::ssize(rows); ++token) {
    for (int64_t channel = 0; channel < std::ssize(rows[token]); ++channel) {
      encode(HEEDFUL_FLOAT16, std::ldexp(rows[token][channel], -exponent),
             data + (place_in_block(operand, token, channel) * 2));
    }
  }
}

// Points `to` at the real values, which this returns.
std::vector<float> unpack(const heedful_packed& packed, Operand operand, heedful_tensor& to) {
  const int64_t batch = packed.data.shape[0];
  const int64_t heads = packed.data.shape[1];
  std::vector<float> values;
  for (int64_t row = 0; row < batch * packed.length * heads; ++row) {
    const Token token{row / heads / packed.length, row / heads % packed.length};
    for (const double value : read_packed(packed, operand, token, row % heads, packed.dim)) {
      values.push_back(static_cast<float>(value));
    }
  }
  to = {.data = values.data(),
        .device = {},
        .dtype = HEEDFUL_FLOAT32,
        .rank = 4,
        .shape = {batch, packed.length, heads, packed.dim},
        .strides = {packed.length * heads * packed.dim, heads * packed.dim, packed.dim, 1}};
  return values;
}

class Reference {
 public:
  Reference(const Call& done, Call& call) : done_(done), call_(call) {}

  void attend() const {
    const int64_t batch = batch_of(args_.q, batching_.cu_seqlens_q);
    if (given(call_.append.k)) append_to_sequences(batch);
    for (int64_t index = 0; index < batch; ++index) {
      const Sequence sequence = resolve(index);
      for (int64_t head = 0; head < axis_size(args_.q, -2); ++head) {
        for (int64_t query = 0; query < std::max(sequence.rows.count, sequence.len_q); ++query) {
          expect_row(sequence.rows[query], head, query < sequence.len_q ? terms(sequence, query, head) : Terms{});
        }
      }
    }
    const int64_t tokens = axis_size(args_.q, -3);
    for (int64_t token = integer_or(batching_.cu_seqlens_q, {batch}, tokens); token < tokens; ++token) {
      for (int64_t head = 0; head < axis_size(args_.q, -2); ++head) expect_row({0, token}, head, {});
    }
  }

  void append_kv() const {
    if (!given(call_.slots)) return append_to_sequences(batch_of(call_.append.k, call_.append.cu_seqlens_new));
    for (const Token token : tokens_of(call_.append.k)) {
      const int64_t slot = integer_or(call_.slots, {token.outer, token.index}, 0);
      if (slot != -1) append(token.outer, token, {slot / tokens_in(args_.k), slot % tokens_in(args_.k)}, 0);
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
    return !mla_ || &tensor == &args_.q || &tensor == &call_.q_latent;
  }
  int64_t tokens_in(const heedful_tensor& tensor) const { return axis_size(tensor, has_heads(tensor) ? -3 : -2); }
  int64_t kv_heads() const { return mla_ ? 1 : axis_size(args_.k, -2); }
  const heedful_factor& v_scale() const { return mla_ ? call_.scales.k_scale : call_.scales.v_scale; }

  static int64_t batch_of(const heedful_tensor& tensor, const heedful_tensor& offsets) {
    return given(offsets) ? offsets.shape[0] - 1 : tensor.shape[0];
  }

  static std::vector<Token> tokens_of(const heedful_tensor& tensor) {
    std::vector<Token> tokens;
    for (int64_t outer = 0; outer < axis_size(tensor, -4); ++outer) {
      for (int64_t index = 0; index < axis_size(tensor, -3); ++index) tokens.push_back({outer, index});
    }
    return tokens;
  }

  std::byte* element(const heedful_tensor& tensor, Token token, int64_t head, int64_t channel) const {
    return has_heads(tensor) ? address(tensor, {token.outer, token.index, head, channel})
                             : address(tensor, {token.outer, token.index, channel});
  }

  Row read(const heedful_tensor& tensor, Token token, int64_t head) const {
    Row row(axis_size(tensor, -1));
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
    const int32_t usual = given(call_.append.k) ? HEEDFUL_ROTATE_NEW_KEYS : HEEDFUL_ROTATE_ALL_KEYS;
    return given(rotary_.cos) && keys == (rotary_.keys == HEEDFUL_ROTATE_DEFAULT ? usual : rotary_.keys);
  }

  Span slots_of(int64_t sequence) const {
    const int64_t columns = axis_size(batching_.page_table, -1);
    Span slots(batching_.cu_seqlens_k, sequence, tokens_in(args_.k) * columns);
    slots.outer = integer_or(batching_.cache_rows, {sequence}, slots.outer);
    return slots;
  }

  Token stored_at(Token slot) const {
    if (!given(batching_.page_table)) return slot;
    const int64_t page_size = tokens_in(args_.k);
    return {integer_or(batching_.page_table, {slot.outer, slot.index / page_size}, 0), slot.index % page_size};
  }

  Span new_tokens_of(int64_t sequence) const {
    return {call_.append.cu_seqlens_new, sequence, given(call_.append.k) ? tokens_in(call_.append.k) : 0};
  }

  void append(int64_t sequence, Token from, Token to, int64_t slot) const {
    for (int64_t head = 0; head < kv_heads(); ++head) {
      Row key = read(call_.append.k, from, head);
      if (rotates(HEEDFUL_ROTATE_NEW_KEYS)) {
        key = rotated(key, integer_or(rotary_.positions_k, {from.outer, from.index}, slot));
      }
      write(args_.k, to, head, key, factor_at(call_.scales.k_scale, sequence, head));
      write(args_.v, to, head, read(call_.append.v, from, head), factor_at(v_scale(), sequence, head));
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
    const Span rows(batching_.cu_seqlens_q, index, tokens_in(args_.q));
    const Span slots = slots_of(index);
    const int64_t leftpad = integer_or(batching_.leftpad_k, {index}, 0);
    const int64_t filled = integer_or(batching_.seqlens_k, {index}, slots.count) + new_tokens_of(index).count;
    return {index, rows, slots, integer_or(batching_.seqlens_q, {index}, rows.count), leftpad, filled - leftpad};
  }

  std::vector<int64_t> visible_keys(const Sequence& sequence, int64_t query, int64_t head, int64_t position) const {
    const int64_t tree_start = sequence.len_k - sequence.len_q;
    std::vector<int64_t> keys;
    for (int64_t key = 0; key < sequence.len_k; ++key) {
      if (masking_.window_left.present != 0 && key >= masking_.sink_tokens &&
          position - key > masking_.window_left.value) {
        key = position - masking_.window_left.value - 1;  // a far cache has too many keys to try each
        continue;
      }
      if (masking_.causal != 0 && key > position) break;
      if (masking_.window_right.present != 0 && key - position > masking_.window_right.value) break;
      const int64_t chunk = masking_.chunk.value;
      if (masking_.chunk.present != 0 && (position < 0 || key / chunk != position / chunk)) continue;
      if (integer_or(masking_.mask, {sequence.index, head, query, key}, 1) == 0) continue;
      if (key >= tree_start && integer_or(masking_.tree_mask, {sequence.index, query, key - tree_start}, 1) == 0)
        continue;
      keys.push_back(key);
    }
    return keys;
  }

  Terms terms(const Sequence& sequence, int64_t query, int64_t head) const {
    const int64_t kv_head = head / (axis_size(args_.q, -2) / kv_heads());
    const auto factor = [&](const heedful_factor& scale) { return factor_at(scale, sequence.index, kv_head); };
    const int64_t at_end = query + sequence.len_k - sequence.len_q;
    const int64_t position = masking_.align == HEEDFUL_ALIGN_START ? query : at_end;
    const Token row = sequence.rows[query];
    const int64_t rotary_position =
        integer_or(rotary_.positions_q, {row.outer, row.index}, std::max(sequence.leftpad + at_end, {}));
    const Row q = given(rotary_.cos) ? read_rotated(args_.q, row, head, rotary_position) : read(args_.q, row, head);
    const Row q_latent = mla_ ? read(call_.q_latent, row, head) : Row{};
    const double scale = call_.scoring.scale.present != 0 ? call_.scoring.scale.value : 1 / std::sqrt(q.size());

    Terms terms;
    for (const int64_t key : visible_keys(sequence, query, head, position)) {
      const Token slot = sequence.slots[sequence.leftpad + key];
      const Token token = stored_at(slot);
      const Row k =
          rotates(HEEDFUL_ROTATE_ALL_KEYS)
              ? read_rotated(args_.k, token, kv_head,
                             integer_or(rotary_.positions_k, {slot.outer, slot.index}, sequence.leftpad + key))
              : read(args_.k, token, kv_head);
      Row v = read(args_.v, token, kv_head);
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
    const bool coarse = given(args_.q) && args_.q.dtype != HEEDFUL_FLOAT32 && args_.q.dtype != HEEDFUL_FLOAT16;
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
  const bool mla_ = call_.operation == Operation::kMla;
  const heedful_attention_args& args_ = call_.args;
  const heedful_batching& batching_ = call_.batching;
  const heedful_rotary& rotary_ = call_.rotary;
  const heedful_masking& masking_ = call_.masking;
  const heedful_scoring& scoring_ = call_.scoring;
};

}  // namespace

void check_result(const Call& done, Call& fresh) {
  if (fresh.operation == Operation::kMla) {  // it has no place for the other rules
    const int32_t causal = fresh.masking.causal;
    fresh.masking = {};
    fresh.masking.causal = causal;
  }
  const Reference reference(done, fresh);
  switch (fresh.operation) {
    case Operation::kAppendKv: reference.append_kv(); break;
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
