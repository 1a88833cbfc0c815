// The kernels that nvcc's generated code registers, each with the PTX in its fat binary.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ptxsim/program/kernel.hpp"

namespace ptxsim {

class FatBinary {
 public:
  struct Image {
    std::string_view text;
    int target;        // 90 for sm_90
    bool is_specific;  // as sm_90a is, which no later GPU runs
    std::unique_ptr<Module> module;
  };

  explicit FatBinary(const void* wrapper);

  // The newest PTX that such a GPU can run.
  Image& image_for(int capability);

  std::vector<Image> images;
};

class Function {
 public:
  static Function& of(const void* host_stub);
  static void add(const void* host_stub, FatBinary& binary, const char* symbol);
  static std::string census();
  static inline const char* (*edit)(const char* ptx) = nullptr;

  Function(FatBinary& binary, const char* symbol) : binary_(binary), symbol_(symbol) {}

  int target_for(int capability) const { return binary_.image_for(capability).target; }
  std::shared_ptr<const Kernel> kernel_to_launch(int capability);

  size_t max_dynamic_shared_bytes = size_t{48} * 1024;

 private:
  struct Version {
    std::shared_ptr<const Kernel> kernel;
    uint64_t launches = 0;
  };

  FatBinary& binary_;
  std::string symbol_;
  std::map<int, Version> versions_;  // by target
};

}  // namespace ptxsim
