// ThreadSanitizer cannot see into libgomp, and would report all that a team shares with its leader. Suppressing those
// reports would hide true ones. This tells it of the two orderings that OpenMP promises, and of no other: a parallel
// region follows what its leader did before, and precedes what its leader does next.
#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

struct Region {
  void (*body)(void*);
  void* shared;
  char start = 0;  // only their addresses matter
  char end = 0;
};

void run_as_member(void* address) {
  auto* region = static_cast<Region*>(address);
  __tsan_acquire(&region->start);
  region->body(region->shared);
  __tsan_release(&region->end);
}

}  // namespace

// What GCC calls for `#pragma omp parallel`. The program's definition comes before libgomp's.
extern "C" [[gnu::visibility("default")]] void GOMP_parallel(void (*body)(void*), void* shared, unsigned threads,
                                                             unsigned flags) {
  const auto real = reinterpret_cast<decltype(&GOMP_parallel)>(dlsym(RTLD_NEXT, "GOMP_parallel"));
  Region region{body, shared};
  __tsan_release(&region.start);
  real(run_as_member, &region, threads, flags);
  __tsan_acquire(&region.end);
}

#endif
