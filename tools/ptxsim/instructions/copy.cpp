// Asynchronous copies: cp.async, and TMA's boxes and runs of bytes.
#include <algorithm>
#include <cstring>

#include "ptxsim/instructions/lanewise.hpp"
#include "ptxsim/instructions/queues.hpp"
#include "ptxsim/instructions/spaces.hpp"
#include "ptxsim/machine/mbarrier.hpp"
#include "ptxsim/machine/tensor_map.hpp"

namespace ptxsim {
namespace {

void ignore_cache_policy(Decoder& decoder) {
  if (decoder.take("L2::cache_hint")) decoder.operand();
}

Action copy_chunks(Decoder& decoder) {
  const bool is_cached = decoder.take("ca");
  decoder.ignore({"cg", "L2::128B", "L2::256B"});
  decoder.need({"global"});
  const Reach reach = take_shared_space(decoder);
  const Address to = decoder.address();
  const Address from = decoder.address();
  const auto bytes = static_cast<uint32_t>(decoder.constant());
  if (bytes != kChunkBytes && (!is_cached || 2 * bytes != kChunkBytes)) decoder.refuse();
  const bool has_policy = decoder.take("L2::cache_hint");
  const bool is_limited = decoder.operands_left() > (has_policy ? 1 : 0);
  const Operand limit = is_limited ? decoder.operand() : Operand{};  // the bytes to read, or whether to read none
  if (has_policy) decoder.operand();
  return [=](Warp& warp) {
    const Lanes<uint64_t> destinations = warp.read(to);
    const Lanes<uint64_t> sources = warp.read(from);
    Words sizes = is_limited ? warp.read<uint32_t>(limit) : Words{};
    if (!is_limited || limit.is_predicate) sizes = lanes_of([&](int lane) { return sizes[lane] != 0 ? 0 : bytes; });
    Work& work = warp.copies.issue();
    work.is_ordinary = true;
    each_lane(warp.active(), [&](int lane) {
      if (sizes[lane] > bytes) fail("bad operand: ", sizes[lane], " bytes of a chunk of ", bytes);
      const SharedPlace place = SharedPlace::of(warp, destinations[lane], reach, bytes);
      std::byte* const chunk = work.hold(warp.cta.shared, place.offset, bytes, Access::kWrite);
      std::memset(chunk, 0, bytes);
      if (sizes[lane] == 0) return;
      if (sources[lane] % bytes != 0) fail("misaligned: address ", Hex{sources[lane]}, " needs ", bytes);
      std::memcpy(chunk, warp.cluster().grid.global.at(sources[lane], sizes[lane]), sizes[lane]);
    });
  };
}

class Box {
 public:
  static Address decode(Decoder& decoder) {
    decoder.ignore({"tile"});
    Address address = decoder.address();
    if (decoder.take_number("", "d") != static_cast<int>(address.coordinates.size())) decoder.refuse();
    return address;
  }

  Box(const Warp& warp, const Address& address, int lane) : global_(warp.cta.cluster.grid.global) {
    constexpr uint32_t kHalfMap = 64;  // its alignment
    std::array<std::byte, size_t{2} * kHalfMap> bytes;
    for (const uint32_t half : {0U, kHalfMap})
      std::memcpy(&bytes[half], locate(warp, Space::kGeneric, warp.read(address)[lane] + half, kHalfMap, Access::kRead),
                  kHalfMap);
    std::memcpy(static_cast<void*>(&map_), bytes.data(), sizeof(map_));
    if (map_.tag != TensorMap::kTag || map_.axes != address.coordinates.size())
      fail("bad operand: no tensor map of ", address.coordinates.size(), " axes");
    for (size_t axis = 0; axis < map_.axes; ++axis) corner_[axis] = warp.read<int32_t>(address.coordinates[axis])[lane];
    if (corner_[0] * map_.byte_strides[0] % kChunkBytes != 0) fail("misaligned: a box from element ", corner_[0]);
  }

  uint32_t bytes() const { return map_.rows() * map_.row_bytes(); }
  uint32_t footprint() const { return map_.rows() * map_.row_pitch(); }

  // Calls visit(bytes into the box, global memory, how many of the chunk's bytes are in bounds), for a box that starts
  // at this shared offset.
  template <class Visit>
  void each_chunk(uint32_t start, Visit visit) const {
    const auto row_start = static_cast<int64_t>(corner_[0] * map_.byte_strides[0]);
    const auto row_end = static_cast<int64_t>(map_.sizes[0] * map_.byte_strides[0]);
    for (uint32_t offset = 0; offset < footprint(); offset += map_.row_pitch()) {
      const std::optional<uint64_t> row = address_of_row(offset / map_.row_pitch());
      for (uint32_t byte = 0; byte < map_.row_bytes(); byte += kChunkBytes) {
        const int64_t along = row_start + byte;
        const uint32_t size = row && along >= 0 ? std::clamp<int64_t>(row_end - along, 0, kChunkBytes) : 0;
        // The hardware reads from the base in place of what is out of bounds.
        std::byte* const data =
            size != 0 ? global_.at(row.value_or(0) + along, size) : global_.at(map_.base, map_.stand_in_bytes());
        visit(swizzled(start + offset + byte, map_.swizzle_span) - start, data, size);
      }
    }
  }

 private:
  std::optional<uint64_t> address_of_row(uint32_t row) const {
    uint64_t address = map_.base;
    for (size_t axis = 1; axis < map_.axes; row /= map_.box[axis++]) {
      const auto coordinate = static_cast<uint64_t>(int64_t{corner_[axis]} + (row % map_.box[axis]));
      if (coordinate >= map_.sizes[axis]) return std::nullopt;
      address += coordinate * map_.byte_strides[axis];
    }
    return address;
  }

  GlobalMemory& global_;
  TensorMap map_;
  TensorMap::Corner corner_{};
};

constexpr uint32_t kBoxAlignment = 128;

Action load_box(Decoder& decoder, Reach reach) {
  decoder.need({"mbarrier::complete_tx::bytes"});
  const bool is_for_pair = decoder.take_number("cta_group::") == 2;
  const bool is_multicast = decoder.take("multicast::cluster");
  const Address to = decoder.address();
  const Address from = Box::decode(decoder);
  const Address barrier_address = decoder.address();
  const Operand ranks = is_multicast ? decoder.operand() : Operand{};
  ignore_cache_policy(decoder);
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const Box box(warp, from, lane);
      const SharedPlace named = SharedPlace::of(warp, warp.read(to)[lane], reach, kBoxAlignment);
      const Mbarrier barrier(warp, warp.read(barrier_address)[lane], Reach::kCluster);
      const uint32_t may_differ = is_for_pair ? 1 : 0;  // a pair's bytes may be counted in either CTA
      if (!is_multicast && (barrier.rank() | may_differ) != (named.cta->rank | may_differ))
        fail("bad operand: the box and its mbarrier are in different CTAs");
      each_lane(is_multicast ? warp.read<uint16_t>(ranks)[lane] : 1U << named.cta->rank, [&](uint32_t rank) {
        Work& work = warp.bulk_loads.issue();
        const auto hold = [&](uint32_t offset, uint32_t bytes) {
          return work.hold(named.in_cta(rank).cta->shared, named.offset + offset, bytes, Access::kWrite);
        };
        std::byte* const tile = box.footprint() == box.bytes() ? hold(0, box.bytes()) : nullptr;
        box.each_chunk(named.offset, [&](uint32_t offset, const std::byte* data, uint32_t size) {
          std::byte* const chunk = tile != nullptr ? tile + offset : hold(offset, kChunkBytes);
          std::fill(std::copy_n(data, size, chunk), chunk + kChunkBytes, std::byte{0});
        });
        const uint32_t counter = (rank & ~may_differ) | (barrier.rank() & may_differ);
        work.on_completion = barrier.in_cta(counter).completion_of(box.bytes());
      });
    });
  };
}

Action load_bytes(Decoder& decoder) {
  decoder.need({"global", "mbarrier::complete_tx::bytes"});
  const Reach reach = take_shared_space(decoder);
  const Address to = decoder.address();
  const Address from = decoder.address();
  const Operand size = decoder.operand();
  const Address barrier_address = decoder.address();
  ignore_cache_policy(decoder);
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const uint64_t source = warp.read(from)[lane];
      const uint32_t bytes = warp.read<uint32_t>(size)[lane];
      if ((source | bytes) % kChunkBytes != 0) fail("misaligned: ", bytes, " bytes from address ", Hex{source});
      const SharedPlace place = SharedPlace::of(warp, warp.read(to)[lane], reach, kChunkBytes);
      const Mbarrier barrier(warp, warp.read(barrier_address)[lane], Reach::kCluster);
      if (barrier.rank() != place.cta->rank) fail("bad operand: the bytes and their mbarrier are in different CTAs");
      Work& work = warp.bulk_loads.issue();
      std::memcpy(work.hold(place.cta->shared, place.offset, bytes, Access::kWrite),
                  warp.cluster().grid.global.at(source, bytes), bytes);
      work.on_completion = barrier.completion_of(bytes);
    });
  };
}

Action store_box(Decoder& decoder, Reach reach) {
  const Address to = Box::decode(decoder);
  const Address from = decoder.address();
  ignore_cache_policy(decoder);
  return [=](Warp& warp) {
    each_lane(warp.active(), [&](int lane) {
      const Box box(warp, to, lane);
      const uint32_t start = SharedPlace::of(warp, warp.read(from)[lane], reach, kBoxAlignment).offset;
      Work& work = warp.bulk_stores.issue();
      work.on_completion = [box, start, tile = work.read_by_proxy(warp.cta.shared, start, box.footprint())] {
        box.each_chunk(
            start, [&](uint32_t offset, std::byte* data, uint32_t size) { std::copy_n(tile + offset, size, data); });
      };
    });
  };
}

Action copy_box(Decoder& decoder) {
  decoder.need({"global"});
  const Reach reach = take_shared_space(decoder);
  return decoder.take("bulk_group") ? store_box(decoder, reach) : load_box(decoder, reach);
}

Action prefetch_box(Decoder& decoder) {
  decoder.need({"L2", "global"});
  Box::decode(decoder);
  ignore_cache_policy(decoder);
  return do_nothing(decoder);
}

}  // namespace

Forms copy_forms() {
  return {
      {"cp.async", copy_chunks},
      {"cp.async.commit_group", commit_group<&Warp::copies>},
      {"cp.async.wait_group", wait_for_groups<&Warp::copies>},
      {"cp.async.wait_all", wait_for_all<&Warp::copies>},
      {"cp.async.bulk", load_bytes},
      {"cp.async.bulk.tensor", copy_box},
      {"cp.async.bulk.prefetch.tensor", prefetch_box},
      {"cp.async.bulk.commit_group", commit_group<&Warp::bulk_stores>},
      {"cp.async.bulk.wait_group", wait_for_groups<&Warp::bulk_stores>},
      {"cp.async.bulk.wait_group.read", wait_for_groups<&Warp::bulk_stores>},
  };
}

}  // namespace ptxsim
