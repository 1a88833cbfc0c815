#include "ptxsim/runtime/kernels.hpp"

#include <fatbinary_section.h>

#include <cstring>

#include "ptxsim/program/tokens.hpp"

namespace ptxsim {
namespace {

// Never destroyed, and made on first use: kernels register while the program starts.
std::map<const void*, Function>& functions() {
  static auto* const all = new std::map<const void*, Function>;
  return *all;
}

template <class Field>
Field field_at(const char* header, size_t offset) {
  Field field;
  std::memcpy(&field, header + offset, sizeof(field));
  return field;
}

}  // namespace

// The container is undocumented. Its header and each image's give their own size, and that of what follows them.
FatBinary::FatBinary(const void* wrapper) {
  constexpr uint16_t kPtx = 1;
  const auto* const start = reinterpret_cast<const char*>(static_cast<const __fatBinC_Wrapper_t*>(wrapper)->data);
  const char* header = start + field_at<uint16_t>(start, 6);
  for (const char* const end = header + field_at<uint64_t>(start, 8); header < end;) {
    const char* const payload = header + field_at<uint32_t>(header, 4);
    const auto bytes = field_at<uint64_t>(header, 8);
    const std::string_view text(payload, field_at<uint16_t>(header, 0) == kPtx ? strnlen(payload, bytes) : 0);
    constexpr std::string_view kTarget = "\n.target sm_";
    if (const size_t at = text.find(kTarget); at != text.npos) {
      std::string_view target = Tokens(text.substr(at + kTarget.size())).peek();
      const bool is_specific = target.ends_with('a');
      target.remove_suffix(is_specific ? 1 : 0);
      images.push_back({text, static_cast<int>(parse_number(target).value_or(0)), is_specific, nullptr});
    }
    header = payload + bytes;
  }
}

FatBinary::Image& FatBinary::image_for(int capability) {
  Image* best = nullptr;
  for (Image& image : images) {
    const bool runs = image.is_specific ? image.target == capability : image.target <= capability;
    if (runs && (best == nullptr || image.target > best->target)) best = &image;
  }
  if (best == nullptr) fail("the kernel has no uncompressed PTX for compute capability ", capability);
  return *best;
}

Function& Function::of(const void* host_stub) {
  const auto function = functions().find(host_stub);
  if (function == functions().end()) fail("no kernel is registered at ", host_stub);
  return function->second;
}

void Function::add(const void* host_stub, FatBinary& binary, const char* symbol) {
  functions().try_emplace(host_stub, binary, symbol);
}

std::string Function::census() {
  std::string lines;
  for (auto& [host_stub, function] : functions()) {
    for (const FatBinary::Image& image : function.binary_.images)
      lines += concat(function.versions_[image.target].launches, " sm_", image.target, " ", demangled(function.symbol_),
                      "\n");
  }
  return lines;
}

std::shared_ptr<const Kernel> Function::kernel_to_launch(int capability) {
  FatBinary::Image& image = binary_.image_for(capability);
  if (!image.module) image.module = std::make_unique<Module>(image.text);
  const auto text = [&] { return std::string(image.module->text_of(symbol_)); };
  if (edit != nullptr) return std::make_shared<Kernel>(*image.module, symbol_, edit(text().c_str()));
  Version& version = versions_[image.target];
  if (!version.kernel) version.kernel = std::make_shared<Kernel>(*image.module, symbol_, text());
  ++version.launches;
  return version.kernel;
}

}  // namespace ptxsim
