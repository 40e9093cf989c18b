// PyTorch asks a device guard for the current device. Its CPU build has none for CUDA.

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto cuda = c10::DeviceType::CUDA;
int (*current_device)();

struct Guard : c10::impl::NoOpDeviceGuardImpl<cuda> {
  c10::Device getDevice() const override { return c10::Device(cuda, current_device()); }
} guard;

}  // namespace

extern "C" void install(int (*current)()) {
  current_device = current;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(cuda)] = &guard;
}
