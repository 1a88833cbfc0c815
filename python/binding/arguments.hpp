// The arguments of one call, found by their names in the table of options. Every search ends at compile time.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "binding/option_table.hpp"

namespace heedful::python {

struct Parameter {
  const char* name;
  Operations operations;
  const char* kind;
};

inline constexpr auto kParameters = std::apply(
    [](const auto&... row) { return std::array{Parameter{row.name, row.operations, row.kind.name}...}; }, kOptions);

template <Operations kOperation>
class Arguments {
  // The position of an argument is the number of the operation's rows before its own.
  static constexpr size_t position_of(size_t row) {
    size_t position = 0;
    for (size_t before = 0; before < row; ++before) position += (kParameters[before].operations & kOperation) != 0;
    return position;
  }

  struct Name {
    // A name that the operation does not take runs off the table, and so does not compile.
    consteval Name(const char* name) : text(name) {
      size_t row = 0;
      while (kParameters.at(row).name != std::string_view(name) || !(kParameters[row].operations & kOperation)) ++row;
      position = position_of(row);
    }

    const char* text;
    size_t position = 0;
  };

 public:
  static constexpr size_t count() { return position_of(kParameters.size()); }

  static constexpr size_t position(Name name) { return name.position; }

  explicit Arguments(PyObject* const* values) : values_(values) {}

  Argument operator[](Name name) const { return {name.text, values_[name.position]}; }

  // Reads each of the operation's options for which the table names fields. `structs` must hold those fields.
  template <class... Structs>
  void read_fields(const Reading& reading, Structs&... structs) const {
    [&]<size_t... kRows>(std::index_sequence<kRows...>) {
      (read_row<kRows>(reading, structs...), ...);
    }(std::make_index_sequence<kParameters.size()>());
  }

 private:
  // A tuple that refers to the field, or an empty one if its struct is not among `structs`.
  template <class Field, class Struct, class... Structs>
  static auto find(Field Struct::* field, Structs&... structs) {
    if constexpr ((std::is_same_v<Struct, Structs> || ...)) {
      return std::tie(std::get<Struct&>(std::tie(structs...)).*field);
    } else {
      return std::tuple();
    }
  }

  template <size_t kRow, class... Structs>
  void read_row(const Reading& reading, Structs&... structs) const {
    static constexpr auto kOption = std::get<kRow>(kOptions);
    if constexpr ((kOption.operations & kOperation) != 0 && !std::is_null_pointer_v<decltype(kOption.kind.read)>) {
      constexpr size_t kPosition = position_of(kRow);
      const Argument argument{kOption.name, values_[kPosition]};
      const auto found = [&](auto... fields) { return std::tuple_cat(find(fields, structs...)...); };
      std::apply([&](auto&... fields) { kOption.kind.read(reading, argument, fields...); },
                 std::apply(found, kOption.fields));
    }
  }

  PyObject* const* values_;
};

}  // namespace heedful::python
