#include "cpu/square_rows.hpp"

#include <algorithm>

namespace heedful::cpu {
namespace {

using core::BlockRow;

template <class Visit>
void each_row(const SquareRows& rows, Visit visit) {
  const core::BlockMask& mask = *rows.mask;
  const int32_t heads = mask.varies_by_head() ? rows.heads : 1;
  for (int32_t head = rows.first_head; head < rows.first_head + heads; ++head) {
    for (int64_t query = rows.first_query & -mask.block_size; query <= rows.last_query; query += mask.block_size) {
      visit(mask.row(rows.sequence, head, static_cast<int32_t>(query)));
    }
  }
}

// The first entry whose square is not before `column`, or else the row's count.
int32_t entry_from(const BlockRow& row, int32_t column) {
  return core::last_at_most(row.count, column - 1, [&](int32_t entry) { return row.indices[entry - 1]; });
}

bool lists_at(const BlockRow& row, int32_t entry, int32_t column) {
  return entry < row.count && row.indices[entry] == column;
}

}  // namespace

core::KeyRange SquareRows::first_shown(core::KeyRange keys) const {
  const int32_t from = keys.begin / mask->block_size;
  int64_t column = mask->key_blocks;
  each_row(*this, [&](const BlockRow& row) {
    if (const int32_t entry = entry_from(row, from); entry < row.count)
      column = std::min<int64_t>(column, row.indices[entry]);
  });
  const auto within = [keys](int64_t key) {
    return static_cast<int32_t>(std::clamp<int64_t>(key, keys.begin, keys.end));
  };
  return {within(column * mask->block_size), within((column + 1) * mask->block_size)};
}

bool SquareRows::are_full(core::KeyRange keys) const {
  const int32_t first = keys.begin / mask->block_size;
  const int32_t end = core::ceil_div(keys.end, mask->block_size);
  bool full = true;
  each_row(*this, [&](const BlockRow& row) {
    for (int32_t column = first, entry = entry_from(row, first); full && column < end; ++column, ++entry) {
      full = lists_at(row, entry, column) && row.pattern(entry) == BlockRow::kFull;
    }
  });
  return full;
}

void SquareRows::write_words(core::KeyRange keys, uint32_t* words) const {
  constexpr int32_t kWordKeys = core::BlockMask::kWordKeys;
  const BlockRow row = mask->row(sequence, first_head, first_query);
  int32_t column = keys.begin / mask->block_size;
  int32_t entry = entry_from(row, column);
  for (int64_t key = keys.begin & -kWordKeys; key < keys.end; key += kWordKeys, ++words) {
    if (key == (column + int64_t{1}) * mask->block_size) entry += lists_at(row, entry, column++) ? 1 : 0;
    if (!lists_at(row, entry, column)) {
      *words = 0;
    } else if (const int32_t pattern = row.pattern(entry); pattern == BlockRow::kFull) {
      *words = ~0U;
    } else {
      *words = mask->word(pattern, first_query, static_cast<int32_t>(key));
    }
  }
}

core::Fault check_squares(const core::BlockMask& mask, int32_t sequence, int32_t heads, int32_t len_q) {
  core::Fault fault;
  each_row({&mask, sequence, 0, heads, 0, len_q - 1}, [&](const BlockRow& row) {
    if (!fault) fault = mask.check_count(sequence, row);
    for (int32_t entry = 0; !fault && entry < row.count; ++entry) fault = mask.check_entry(sequence, row, entry);
  });
  return fault;
}

}  // namespace heedful::cpu
