// A kernel, decoded once: each instruction is a function of a warp.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ptxsim/lanes.hpp"
#include "ptxsim/program/syntax.hpp"

namespace ptxsim {

class Warp;

// A slot holds a word of each lane. A 64-bit value takes two, low words first, and a predicate is 0 or not.
struct Operand {
  const Words* constant = nullptr;  // else it is in the warp's slots
  uint32_t slot = 0;
  bool is_wide = false;
  bool is_predicate = false;
};

// Like std::function, which would double the time that the instructions take to compile.
class Action {
 public:
  Action() = default;
  template <class Body>
  Action(Body body) : body_(new Holder<Body>(std::move(body))) {}

  void operator()(Warp& warp) const { body_->run(warp); }

 private:
  struct Base {
    virtual ~Base() = default;
    virtual void run(Warp& warp) const = 0;
  };
  template <class Body>
  struct Holder final : Base {
    explicit Holder(Body&& held) : body(std::move(held)) {}
    void run(Warp& warp) const override { body(warp); }
    Body body;
  };

  std::unique_ptr<Base> body_;
};

struct Instruction {
  Action action;
  std::optional<Operand> guard;
  bool guard_is_negated = false;
};

// A special register, or the address of a shared variable: a value that is known when a warp starts.
struct Preset {
  Operand place;
  uint32_t (*value)(const Warp& warp, int lane);
  uint32_t offset;
};

// The driver keeps the start of a CTA's shared memory to itself.
inline constexpr uint32_t kReservedSharedBytes = 1024;

std::string demangled(const std::string& symbol);

class Kernel {
 public:
  // Fails, with their names, if any of its instructions are not simulated.
  Kernel(const Module& module, const std::string& symbol, std::string text);

  // The instruction's text, and its source lines if they were compiled in.
  std::string describe(uint32_t index) const;

  struct Parameter {
    uint32_t offset;
    uint32_t bytes;
  };

  std::string name;
  std::vector<Parameter> parameters;
  uint32_t dynamic_shared_start = kReservedSharedBytes;
  uint32_t static_shared_bytes = 0;
  uint32_t local_bytes = 0;  // of each thread
  std::vector<Instruction> instructions;
  uint32_t slots = 0;
  std::vector<Preset> presets;

 private:
  friend class Symbols;

  std::string text_;
  Entry entry_;
  std::deque<std::array<Words, 2>> constants_;
};

}  // namespace ptxsim
