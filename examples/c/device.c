#include "device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { ARENA_BYTES = 256 << 20, ALIGNMENT = 256 };

static heedful_device device = {HEEDFUL_DEVICE_CPU, 0};
static void* arena = NULL;
static size_t arena_used = 0;

static void require(int condition, const char* complaint) {
  if (condition) return;
  fprintf(stderr, "%s\n", complaint);
  exit(EXIT_FAILURE);
}

void check(heedful_status status) { require(status == HEEDFUL_OK, heedful_last_error()); }

#ifdef WITH_CUDA
static void check_cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

static int has_gpu_backend(void) {
  for (int32_t index = 0; index < heedful_backend_count(); ++index) {
    heedful_backend_info backend = HEEDFUL_INIT(heedful_backend_info);
    check(heedful_backend_describe(index, &backend));
    if (backend.device_kind == HEEDFUL_DEVICE_CUDA && backend.usable) return 1;
  }
  return 0;
}
#endif

heedful_device open_device(void) {
#ifdef WITH_CUDA
  if (has_gpu_backend()) {
    device.kind = HEEDFUL_DEVICE_CUDA;
    check_cuda(cudaMalloc(&arena, ARENA_BYTES));
    check_cuda(cudaMemset(arena, 0, ARENA_BYTES));
    return device;
  }
#endif
  arena = calloc(ARENA_BYTES, 1);
  require(arena != NULL, "out of memory");
  return device;
}

void close_device(void) {
  if (device.kind == HEEDFUL_DEVICE_CPU) free(arena);
#ifdef WITH_CUDA
  if (device.kind == HEEDFUL_DEVICE_CUDA) check_cuda(cudaFree(arena));
#endif
}

static void copy(void* destination, const void* source, size_t bytes) {
  if (device.kind == HEEDFUL_DEVICE_CPU) memcpy(destination, source, bytes);
#ifdef WITH_CUDA
  if (device.kind == HEEDFUL_DEVICE_CUDA) check_cuda(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault));
#endif
}

void* device_copy(const void* source, size_t bytes) {
  void* memory = (char*)arena + arena_used;
  arena_used += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  require(arena_used <= ARENA_BYTES, "the arena is full");
  if (source != NULL) copy(memory, source, bytes);
  return memory;
}

void copy_to_host(void* destination, const void* source, size_t bytes) { copy(destination, source, bytes); }
