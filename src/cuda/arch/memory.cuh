// Shared memory by 32-bit address, and ordered access to global memory.
#pragma once

#include <cstdint>

#include "cuda/arch/thread.cuh"

namespace heedful::arch {

HEEDFUL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Maps a shared address to the same place in CTA `rank` of the cluster.
HEEDFUL_DEVICE uint32_t address_in_cta(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// A tile is stored as panels, each 128 bytes of every row. The 128-byte swizzle permutes a row's 16-byte chunks, to
// avoid bank conflicts.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunksPerPanelRow = kPanelRowBytes / kChunkBytes;
inline constexpr int kSwizzlePeriodBytes = 1024;

template <int kRows, int kRowBytes>
struct SwizzledTile {
  static constexpr int kPanels = kRowBytes / kPanelRowBytes;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;

  alignas(kSwizzlePeriodBytes) uint8_t bytes[kRows * kRowBytes];

  static HEEDFUL_DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    if constexpr (kPanels == 0) {  // two short rows share a panel row
      static_assert(2 * kRowBytes == kPanelRowBytes);
      return (row * kRowBytes) + (((chunk ^ (row / 2)) % kRowChunks) * kChunkBytes);
    } else {
      const uint32_t panel = chunk / kChunksPerPanelRow;
      return (panel * kPanelBytes) + (row * kPanelRowBytes) + (((chunk ^ row) % kChunksPerPanelRow) * kChunkBytes);
    }
  }
  HEEDFUL_DEVICE uint32_t address() const { return shared_address(bytes); }
  HEEDFUL_DEVICE uint32_t address(int row, int chunk) const { return address() + offset(row, chunk); }
  // Returns the address of a row's chunk c + `chunks`, given that of chunk c. c and `chunks` must share no set bit.
  static HEEDFUL_DEVICE uint32_t moved_along(uint32_t address, uint32_t chunks) {
    return (address ^ (chunks % kChunksPerPanelRow * kChunkBytes)) + (chunks / kChunksPerPanelRow * kPanelBytes);
  }
  HEEDFUL_DEVICE void* at(int row, uint32_t byte) {
    return bytes + offset(row, byte / kChunkBytes) + (byte % kChunkBytes);
  }
};

// An array that may be empty.
template <class Tile, int kStages>
struct Tiles {
  Tile at[kStages];
};
template <class Tile>
struct Tiles<Tile, 0> {};

// Returns the CTA's dynamic shared memory. Its address passes through a shuffle, or ptxas would read a slow special
// register for it at each use.
template <class Layout>
HEEDFUL_DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(kSwizzlePeriodBytes) uint8_t bytes[];
  return *static_cast<Layout*>(__cvta_shared_to_generic(static_cast<uint32_t>(uniform(shared_address(bytes)))));
}

HEEDFUL_DEVICE uint4 load_chunk(uint32_t address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

HEEDFUL_DEVICE void store_chunk(uint32_t address, uint4 chunk) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

// nvcc splits a plain store into words where it loses track of a pointer's alignment.
HEEDFUL_DEVICE void store_global_chunk(void* address, uint4 chunk) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
               "r"(chunk.w)
               : "memory");
}

HEEDFUL_DEVICE void store_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
HEEDFUL_DEVICE void ldmatrix(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

HEEDFUL_DEVICE void ldmatrix_transposed(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

HEEDFUL_DEVICE void stmatrix(uint32_t address, const uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(fragment[0]),
               "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

inline constexpr int kLineBytes = 128;

HEEDFUL_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
HEEDFUL_DEVICE void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A kernel's parameters start in no cache, and one warp would wait for their lines one after another. So each warp of
// the CTA touches different lines.
template <int kThreads, class Parameters>
HEEDFUL_DEVICE void prefetch_parameters(const Parameters& parameters) {
  constexpr uint32_t kLineWords = 16;
  constexpr uint32_t kLastWord = (sizeof(Parameters) / 4) - 1;
  const uint32_t own = warp() * kLineWords;  // uniform, or the branch below would cost ptxas its uniform registers
  uint32_t sum = 0;
#pragma unroll
  for (uint32_t word = 0; word <= kLastWord; word += kThreads / kWarpThreads * kLineWords) {
    sum += reinterpret_cast<const uint32_t*>(&parameters)[min(word + own, kLastWord)];
  }
  if (sum == 1) __nanosleep(0);  // a harmless use, which keeps the loads
}

// Orders ordinary accesses to shared memory against those of the tensor cores and TMA.
HEEDFUL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

HEEDFUL_DEVICE uint64_t load_relaxed(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

}  // namespace heedful::arch
