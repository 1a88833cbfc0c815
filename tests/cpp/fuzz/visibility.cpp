#include "visibility.hpp"

#include <algorithm>
#include <stdexcept>

namespace heedful::test {
namespace {

int64_t within(int64_t number, int64_t lower, int64_t upper) {
  if (number < lower || number > upper) throw std::out_of_range("it accepted bad index data");
  return number;
}

std::vector<int64_t> listed_keys(const Call& call, const Query& query, const heedful_key_lists& lists, int64_t keys) {
  const auto [outer, token] = query.token;
  const bool has_heads = lists.indices.rank == call.args.out.rank;
  const int64_t width = axis_size(lists.indices, -1);
  const int64_t size = lists.block_size.present != 0 ? lists.block_size.value : 1;
  const int64_t count = within(integer_or(lists.counts, {outer, token}, width), 0, width);
  std::vector<int64_t> listed;
  for (int64_t place = 0; place < count; ++place) {
    const int64_t entry = has_heads ? integer_or(lists.indices, {outer, token, query.kv_head, place}, -1)
                                    : integer_or(lists.indices, {outer, token, place}, -1);
    if (entry == -1) continue;
    const int64_t first = within(entry * size, 0, keys - 1);
    for (int64_t key = first; key < std::min(first + size, keys); ++key) listed.push_back(key);
  }
  return listed;
}

// A far cache has too many keys to try each.
std::vector<int64_t> keys_worth_trying(const heedful_masking& masking, const Query& query) {
  std::vector<int64_t> keys;
  const int64_t left = masking.window_left.value;
  const int64_t first = masking.window_left.present != 0 && left < query.position ? query.position - left : 0;
  for (int64_t key = 0; key < std::min({masking.sink_tokens, first, query.len_k}); ++key) keys.push_back(key);
  for (int64_t key = first; key < query.len_k; ++key) keys.push_back(key);
  return keys;
}

bool rules_show(const heedful_masking& masking, int64_t position, int64_t key) {
  const auto exceeds = [](int64_t distance, heedful_optional_int bound) {
    return bound.present != 0 && distance > bound.value;
  };
  if (key >= masking.sink_tokens && exceeds(position - key, masking.window_left)) return false;
  if ((masking.causal != 0 && key > position) || exceeds(key - position, masking.window_right)) return false;
  return masking.chunk.present == 0 || (position >= 0 && key / masking.chunk.value == position / masking.chunk.value);
}

bool masks_show(const heedful_masking& masking, const Query& query, int64_t key) {
  const int64_t in_tree = key - (query.len_k - query.len_q);
  return integer_or(masking.mask, {query.sequence, query.head, query.index, key}, 1) != 0 &&
         (in_tree < 0 || integer_or(masking.tree_mask, {query.sequence, query.index, in_tree}, 1) != 0);
}

bool ranges_show(const heedful_key_ranges& ranges, Token token, int64_t key) {
  return integer_or(ranges.first_key, {token.outer, token.index}, key) <= key &&
         key <= integer_or(ranges.last_key, {token.outer, token.index}, key);
}

bool block_mask_shows(const heedful_block_mask& mask, const Query& query, int64_t key) {
  if (!given(mask.indices)) return true;
  const int64_t size = mask.block_size;
  const int64_t row = within(query.index, 0, mask.len_q - 1) / size;
  const int64_t own_column = within(key, 0, mask.len_k - 1) / size;
  const int64_t count = integer_or(mask.counts, {query.sequence, query.head, row}, 0);
  bool shown = false;
  int64_t column = -1;
  for (int64_t place = 0; place < within(count, 0, axis_size(mask.indices, -1)); ++place) {
    const Index entry{query.sequence, query.head, row, place};
    column = within(integer_or(mask.indices, entry, 0), column + 1, (mask.len_k - 1) / size);
    const int64_t pattern = within(integer_or(mask.pattern_indices, entry, -1), -1, axis_size(mask.patterns, -3) - 1);
    if (column != own_column) continue;
    const int64_t word =
        pattern == -1 ? -1 : integer_or(mask.patterns, {pattern, query.index % size, key % size / 32}, 0);
    shown = ((word >> (key % 32)) & 1) != 0;
  }
  return shown;
}

}  // namespace

std::vector<int64_t> visible_keys(const Call& call, const Query& query) {
  std::vector<int64_t> keys = given(call.key_lists.indices) ? listed_keys(call, query, call.key_lists, query.len_k)
                                                            : keys_worth_trying(call.masking, query);
  std::erase_if(keys, [&](int64_t key) {
    return !rules_show(call.masking, query.position, key) || !masks_show(call.masking, query, key) ||
           !ranges_show(call.key_ranges, query.token, key) || !block_mask_shows(call.block_mask, query, key);
  });
  return keys;
}

std::vector<int64_t> extra_slots(const Call& call, const Query& query, int64_t slots) {
  heedful_key_lists lists{};
  lists.indices = call.extra_cache.indices;
  lists.counts = call.extra_cache.counts;
  return listed_keys(call, query, lists, slots);
}

}  // namespace heedful::test
