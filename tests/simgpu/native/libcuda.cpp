// libcuda.so.1, as far as the plugin and the tests call it themselves.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

namespace {

enum Status { success, invalid_value, not_initialized = 3, no_device = 100, invalid_device };

constexpr int max_gpus = 16;
pid_t owner;  // the process that started CUDA, which a fork does not inherit
int count, visible[max_gpus];
bool has_context[max_gpus];
thread_local int capture_mode;  // at first global, which is 0
thread_local bool* pushed;      // the context that cuCtxPushCurrent has made current
size_t (*make_stream)(int device, unsigned flags);

// The digit of the GPU's number, repeated: GPU 1 is GPU-11111111-1111-1111-1111-111111111111.
bool begins_uuid(int gpu, const char* text, size_t length) {
  char uuid[] = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  while (char* digit = strchr(uuid, 'x')) *digit = "0123456789abcdef"[gpu];
  return length > strlen("GPU-") && strncmp(uuid, text, length) == 0;
}

// The GPU that an entry of CUDA_VISIBLE_DEVICES names, or -1.
int named(const char* entry, int installed) {
  char* end;
  const long index = strtol(entry, &end, 10);
  if (end != entry) return 0 <= index && index < installed ? index : -1;
  for (int gpu = 0; gpu < installed; ++gpu) {
    if (begins_uuid(gpu, entry, strcspn(entry, ","))) return gpu;
  }
  return -1;
}

// A bad entry ends the list, and a repeated one empties it.
int list_visible(int installed) {
  const char* entry = getenv("CUDA_VISIBLE_DEVICES");
  int found = 0;
  if (!entry) {
    for (; found < installed; ++found) visible[found] = found;
    return found;
  }
  for (int gpu; (gpu = named(entry, installed)) >= 0; ++entry) {
    for (int i = 0; i < found; ++i) {
      if (visible[i] == gpu) return 0;
    }
    visible[found++] = gpu;
    if (!(entry = strchr(entry, ','))) break;
  }
  return found;
}

Status check(int device) {
  if (owner != getpid()) return not_initialized;
  return 0 <= device && device < count ? success : invalid_device;
}

}  // namespace

extern "C" {

Status cuInit(unsigned) {
  if (!owner) {
    owner = getpid();
    const char* installed = getenv("SIMGPU_GPUS");
    count = list_visible(installed ? atoi(installed) : 0);
  }
  return owner != getpid() ? not_initialized : count ? success : no_device;
}

Status cuDriverGetVersion(int* version) {
  *version = 13000;
  return success;
}

Status cuGetErrorName(Status status, const char** name) {
  *name = status == not_initialized  ? "CUDA_ERROR_NOT_INITIALIZED"
          : status == no_device      ? "CUDA_ERROR_NO_DEVICE"
          : status == invalid_device ? "CUDA_ERROR_INVALID_DEVICE"
                                     : nullptr;
  return *name ? success : invalid_value;
}

// NVRTC calls this without checking that it exists.
Status cuGetExportTable(const void** table, const void*) {
  *table = nullptr;
  return invalid_value;
}

Status cuDeviceGetCount(int* result) {
  *result = count;
  return owner == getpid() ? success : not_initialized;
}

Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return check(ordinal);
}

Status cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "Simulated GPU");
  return check(device);
}

Status cuDeviceGetUuid_v2(char* uuid, int device) {
  if (Status status = check(device)) return status;
  memset(uuid, 0x11 * visible[device], 16);
  return success;
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (Status status = check(device)) return status;
  *value = attribute == 13 ? 1000000 : 0;  // only the clock rate, in kHz
  return success;
}

Status cuDevicePrimaryCtxRetain(void** context, int device) {
  if (Status status = check(device)) return status;
  has_context[device] = true;
  *context = &has_context[device];
  return success;
}

Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  if (Status status = check(device)) return status;
  *flags = 0;
  *active = has_context[device];
  return success;
}

Status cuThreadExchangeStreamCaptureMode(int* mode) {
  const int previous = capture_mode;
  capture_mode = *mode;
  *mode = previous;
  return success;
}

int simThreadCaptureMode() { return capture_mode; }

Status cuCtxPushCurrent_v2(bool* context) {
  pushed = context;
  return success;
}

Status cuCtxPopCurrent_v2(bool** context) {
  *context = pushed;
  pushed = nullptr;
  return success;
}

void simSetStreamMaker(decltype(make_stream) maker) { make_stream = maker; }

Status cuStreamCreate(size_t* stream, unsigned flags) {
  if (!pushed || !make_stream) return invalid_value;
  *stream = make_stream(pushed - has_context, flags);
  return success;
}

// Device memory is host memory. These know nothing of the streams, which are in Python.
Status cuCtxSynchronize() { return success; }

Status cuMemsetD8_v2(void* target, unsigned char byte, size_t size) {
  memset(target, byte, size);
  return success;
}

Status cuMemcpyDtoH_v2(void* target, const void* source, size_t size) {
  memcpy(target, source, size);
  return success;
}
}
