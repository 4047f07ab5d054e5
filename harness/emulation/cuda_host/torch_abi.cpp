// Makes an extension on torch's stable ABI take the host's tensors for a GPU's.
#include <dlfcn.h>

#include <cstdint>
#include <cstring>

#include "runtime.h"

#define REAL(function) ((decltype(&function))dlsym(host.libtorch, #function))

extern "C" {

int aoti_torch_new_tensor_handle(void *tensor, void **copy) {
  return REAL(aoti_torch_new_tensor_handle)(tensor, copy);
}

// The extension's "cuda" is torch's CPU, for the tensors that it is given and those that it makes.
int32_t aoti_torch_device_type_cuda() { return 0; }
int32_t aoti_torch_device_type_cpu() { return -1; }
int aoti_torch_get_device_index(void *, int32_t *index) { return *index = 0; }
int aoti_torch_create_device_guard(int32_t, void **guard) { return *guard = nullptr, 0; }
int aoti_torch_delete_device_guard(void *) { return 0; }
int aoti_torch_get_current_cuda_stream(int32_t, void **stream) { return *stream = host.current_stream, 0; }

// What it registers for the CPU goes to a key that no tensor has.
int aoti_torch_library_init_impl(const char *name, const char *key, const char *file, uint32_t line,
                                 void **library) {
  key = !std::strcmp(key, "CUDA") ? "CPU" : !std::strcmp(key, "CPU") ? "XLA" : key;
  return REAL(aoti_torch_library_init_impl)(name, key, file, line, library);
}

int torch_c10_cuda_check_msg(int32_t error, const char *, const char *, uint32_t, bool, char **message) {
  *message = error ? (char *)"CUDA error: invalid argument" : nullptr;
  return 0;
}
void torch_c10_cuda_free_error_msg(char *) {}

// Python learns of each tensor whose address is taken, and so knows what a kernel's pointers are.
int aoti_torch_get_data_ptr(void *tensor, void **address) {
  void *copy;
  aoti_torch_new_tensor_handle(tensor, &copy);
  require(host.note_tensor(copy));
  return REAL(aoti_torch_get_data_ptr)(tensor, address);
}
int torch_get_const_data_ptr(void *tensor, void **address) { return aoti_torch_get_data_ptr(tensor, address); }
int torch_get_mutable_data_ptr(void *tensor, void **address) { return aoti_torch_get_data_ptr(tensor, address); }
}
