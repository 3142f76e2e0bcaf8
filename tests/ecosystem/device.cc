// A device for Paddle's plug-in interface. It has memory of its own, and borrows the CPU's kernels.
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

template <class... Arguments>
C_Status succeed(Arguments...) { return C_SUCCESS; }

template <size_t value, class... Arguments>
C_Status answer(Arguments..., size_t* result) { *result = value; return C_SUCCESS; }

C_Status copy(C_Device, void* to, const void* from, size_t size) {
  memcpy(to, from, size);
  return C_SUCCESS;
}

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("mock");
  params->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface* api = params->interface;
  memset(api, 0, sizeof(*api));
  api->size = sizeof(*api);
  api->initialize = api->finalize = succeed;
  api->init_device = api->set_device = api->deinit_device = api->synchronize_device = succeed;
  api->get_device = [](C_Device device) { device->id = 0; return C_SUCCESS; };
  api->create_stream = [](C_Device, C_Stream* stream) { *stream = nullptr; return C_SUCCESS; };
  api->destroy_stream = api->synchronize_stream = succeed;
  api->create_event = succeed;
  api->record_event = api->stream_wait_event = succeed;
  api->destroy_event = api->synchronize_event = succeed;
  api->device_memory_allocate = [](C_Device, void** memory, size_t size) {
    return (*memory = malloc(size)) ? C_SUCCESS : C_FAILED;
  };
  api->device_memory_deallocate = [](C_Device, void* memory, size_t) {
    free(memory);
    return C_SUCCESS;
  };
  api->memory_copy_h2d = api->memory_copy_d2h = api->memory_copy_d2d = copy;
  api->get_device_count = answer<1>;
  api->get_device_list = answer<0>;
  api->device_min_chunk_size = answer<512, C_Device>;
  api->device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    *total = *unused = size_t{1} << 30;
    return C_SUCCESS;
  };
}
