// What the stand-ins ask of Python. `Host` in calls.py has the same fields, in the same order.
#pragma once
#include <cstddef>
#include <stdexcept>
#include <string>

struct Host {
  // Each returns whether it succeeded.
  int (*launch)(const char *library, const char *kernel, const unsigned *grid, const unsigned *block,
                void **arguments, size_t shared_bytes, int most_shared_bytes, void *stream);
  int (*fill)(void *target, int value, size_t size, void *stream);
  int (*copy)(void *target, const void *source, size_t size, void *stream);
  int (*synchronize)();
  int (*note_tensor)(void *handle);
  int (*lacks)(const char *name);
  int (*is_capturing)();
  void *current_stream, *libtorch;
  int capability, multiprocessors, shared_bytes;
};

extern "C" Host host;
extern "C" void lacks(const char *name);

// Python keeps the real error. This one only unwinds the library's code.
inline void require(bool succeeded) {
  if (!succeeded) throw std::runtime_error("the emulated GPU has stopped");
}
