// Loads, stores and atomics. Each takes effect at once, so the orderings and fences between them always hold.
#include <algorithm>
#include <cstring>
#include <functional>

#include "ptxsim/instructions/lanewise.hpp"
#include "ptxsim/instructions/spaces.hpp"

namespace ptxsim {
namespace {

constexpr size_t kMaxElements = 4;

void ignore_orderings(Decoder& decoder) {
  decoder.ignore({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys"});
}

template <class Make>
Action with_element_type(Decoder& decoder, Make make) {
  ignore_orderings(decoder);
  decoder.ignore({"nc", "ca", "cg", "cs", "v2", "v4"});
  if (decoder.take("f32")) return make.template operator()<uint32_t>();
  if (decoder.take("u8") || decoder.take("b8")) return make.template operator()<uint8_t>();
  if (decoder.take("s8")) return make.template operator()<int8_t>();
  return with_integer_type(decoder, make);
}

std::vector<Operand> elements(Decoder& decoder, size_t element_bytes) {
  std::vector<Operand> list = decoder.operands();
  if (list.size() > kMaxElements || list.size() * element_bytes > kChunkBytes) decoder.refuse();
  return list;
}

// nvcc names this space in each access that the kernels make, so no generic address needs to reach it.
Space take_any_space(Decoder& decoder) { return decoder.take("local") ? Space::kLocal : take_space(decoder); }

std::byte* locate_for_lane(Warp& warp, int lane, Space space, uint64_t address, uint32_t bytes, Access access) {
  if (space != Space::kLocal) return locate(warp, space, address, bytes, access);
  const size_t size = warp.local_memory.size() / kLanes;
  if (address % bytes != 0) fail("misaligned: local address ", Hex{address}, " needs ", bytes);
  if (address >= size || address + bytes > size)
    fail("out of bounds: ", bytes, " bytes at ", address, " of the ", size, " of local memory");
  return &warp.local_memory[(lane * size) + address];
}

Action load(Decoder& decoder) {
  const Space space = take_any_space(decoder);
  return with_element_type(decoder, [&]<class Value>() -> Action {
    const std::vector<Operand> results = elements(decoder, sizeof(Value));
    const Address address = decoder.address();
    return [=](Warp& warp) {
      const Lanes<uint64_t> addresses = warp.read(address);
      const bool is_broadcast = space != Space::kLocal && is_uniform(addresses, warp.active());
      std::array<Lanes<Value>, kMaxElements> values{};
      each_lane(is_broadcast ? 1U << first_lane(warp.active()) : warp.active(), [&](int lane) {
        const std::byte* data =
            locate_for_lane(warp, lane, space, addresses[lane], results.size() * sizeof(Value), Access::kRead);
        for (size_t index = 0; index < results.size(); ++index)
          std::memcpy(&values[index][lane], data + (index * sizeof(Value)), sizeof(Value));
      });
      for (size_t index = 0; index < results.size(); ++index) {
        if (is_broadcast) values[index].fill(Value{values[index][first_lane(warp.active())]});
        warp.write(results[index], values[index]);
      }
    };
  });
}

Action store(Decoder& decoder) {
  const Space space = take_any_space(decoder);
  return with_element_type(decoder, [&]<class Value>() -> Action {
    const Address address = decoder.address();
    const std::vector<Operand> sources = elements(decoder, sizeof(Value));
    return [=](Warp& warp) {
      const Lanes<uint64_t> addresses = warp.read(address);
      std::array<Lanes<Value>, kMaxElements> values;
      for (size_t index = 0; index < sources.size(); ++index) values[index] = warp.read<Value>(sources[index]);
      each_lane(warp.active(), [&](int lane) {
        std::byte* data =
            locate_for_lane(warp, lane, space, addresses[lane], sources.size() * sizeof(Value), Access::kWrite);
        for (size_t index = 0; index < sources.size(); ++index)
          std::memcpy(data + (index * sizeof(Value)), &values[index][lane], sizeof(Value));
      });
    };
  });
}

template <class Value>
Action atomic_of(Decoder& decoder, Space space, std::string_view name, bool has_result) {
  using Update = Value (*)(Value old, Value first, Value second);
  Update update = name == "add"   ? Update([](Value old, Value a, Value) -> Value { return old + a; })
                  : name == "max" ? Update([](Value old, Value a, Value) { return std::max(old, a); })
                  : name == "cas" ? Update([](Value old, Value a, Value b) { return old == a ? b : old; })
                                  : nullptr;
  if constexpr (std::is_integral_v<Value>) {
    if (name == "min") update = [](Value old, Value a, Value) { return std::min(old, a); };
    if (name == "or") update = [](Value old, Value a, Value) -> Value { return old | a; };
  }
  if (update == nullptr) decoder.refuse();
  const Operand result = has_result ? decoder.operand() : Operand{};
  const Address address = decoder.address();
  const Operand first = decoder.operand();
  const Operand second = name == "cas" ? decoder.operand() : first;
  return [=](Warp& warp) {
    const Lanes<uint64_t> addresses = warp.read(address);
    const Lanes<Value> firsts = warp.read<Value>(first);
    const Lanes<Value> seconds = warp.read<Value>(second);
    Lanes<Value> olds{};
    each_lane(warp.active(), [&](int lane) {
      std::byte* const data = locate(warp, space, addresses[lane], sizeof(Value), Access::kWrite);
      std::memcpy(&olds[lane], data, sizeof(Value));
      const Value updated = update(olds[lane], firsts[lane], seconds[lane]);
      std::memcpy(data, &updated, sizeof(Value));
    });
    if (has_result) warp.write(result, olds);
  };
}

Action atomic(Decoder& decoder) {
  const Space space = take_space(decoder);
  ignore_orderings(decoder);
  const std::string_view name = decoder.take_next();
  const bool has_result = !decoder.has_address();
  if (decoder.take("f32")) return atomic_of<float>(decoder, space, name, has_result);
  return with_integer_type(decoder, [&]<class Value>() { return atomic_of<Value>(decoder, space, name, has_result); });
}

Action convert_address(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const uint64_t window = window_of(take_space(decoder));
  return lanewise<uint64_t, uint64_t>(decoder, [=](uint64_t from) { return to_space ? from - window : from + window; });
}

Action address_in_cta(Decoder& decoder) {
  return lanewise<uint32_t, uint32_t, uint32_t>(
      decoder, [](uint32_t address, uint32_t rank) { return (address % (1U << kRankShift)) | (rank << kRankShift); });
}

Action fence(Decoder& decoder) {
  ignore_orderings(decoder);
  decoder.ignore({"gl", "mbarrier_init"});
  return do_nothing(decoder);
}

Action proxy_fence(Decoder& decoder) {
  const Space space = take_space(decoder);
  if (space == Space::kGlobal) return do_nothing(decoder);
  return [=](Warp& warp) {
    for (Cta& cta : warp.cluster().ctas) {
      if (&cta == &warp.cta || space != Space::kShared) cta.shared.fence();
    }
  };
}

}  // namespace

Forms memory_forms() {
  return {
      {"ld", load},
      {"st", store},
      {"atom", atomic},
      {"red", atomic},
      {"cvta", convert_address, "u64"},
      {"mapa.shared::cluster.u32", address_in_cta},
      {"membar", fence},
      {"fence", fence},
      {"fence.proxy.async", proxy_fence},
      {"prefetch.global.L1", do_nothing},
      {"prefetch.global.L2", do_nothing},
      {"prefetch.tensormap", do_nothing},
      {"createpolicy.fractional.L2::evict_first.b64", do_nothing},
      {"createpolicy.fractional.L2::evict_last.b64", do_nothing},
      {"createpolicy.fractional.L2::evict_normal.b64", do_nothing},
  };
}

}  // namespace ptxsim
