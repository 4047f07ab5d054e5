// What the stand-ins ask of Python. calls.py has the same fields, in the same order.
#pragma once
#include <cstddef>
#include <stdexcept>
#include <string>

constexpr int DEFAULT_SHARED_BYTES = 48 * 1024;

struct Kernel {
  const char *library, *name;
  const void *image;           // the fat binary of its file
  int most_shared_bytes = -1;  // dynamic ones, if cudaFuncSetAttribute has set them
};

struct Host {
  // Each returns whether it succeeded.
  int (*launch)(const Kernel *kernel, const unsigned *grid, const unsigned *block, void **arguments,
                size_t shared_bytes, void *stream);
  int (*describe)(const Kernel *kernel, int *most_threads, size_t *static_shared_bytes);
  int (*allocate)(void **address, size_t size, int can_be_captured);
  int (*free)(void *address);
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
