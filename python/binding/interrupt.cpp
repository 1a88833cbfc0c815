#include "binding/interrupt.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace heedful::python {
namespace {

// Only the main thread has a watch, and it runs no Python code meanwhile, so there is at most one.
volatile int32_t interrupted = 0;
struct sigaction previous;

void note_interrupt(int signal, siginfo_t* info, void* context) {
  if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
  // This comes last, so that Python knows of the signal by the time that the call has stopped.
  __atomic_store_n(&interrupted, 1, __ATOMIC_SEQ_CST);
}

}  // namespace

InterruptWatch::InterruptWatch() {
  if (syscall(SYS_gettid) != getpid()) return;
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  // A child that another thread forked during a watch inherits its handler, which must not call itself.
  if (action.sa_sigaction != note_interrupt) previous = action;
  interrupted = 0;
  action.sa_sigaction = note_interrupt;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
  flag_ = &interrupted;
}

InterruptWatch::~InterruptWatch() {
  if (flag_ != nullptr) sigaction(SIGINT, &previous, nullptr);
}

}  // namespace heedful::python
