// Ctrl-C during a call on the CPU. Python's handler only notes the signal, for when the call has returned.
#pragma once

#include <cstdint>

namespace heedful::python {

// While it lives, SIGINT sets a flag before it goes on to the handler that was there.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  // Null where no handler could end the call: outside the main thread, or if the signal has none.
  const volatile int32_t* flag() const { return flag_; }

 private:
  const volatile int32_t* flag_ = nullptr;
};

}  // namespace heedful::python
