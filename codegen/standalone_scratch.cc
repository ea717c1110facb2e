// Linked into an exported library whose host code asks for scratch memory. Where tirx-prof has not
// registered its hooks, these take their place, with the driver's stream-ordered allocator.
#include <dlfcn.h>
#include <string.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace {

thread_local uint64_t address;
thread_local void* stream;

// The driver's function of this name, whose result is 0 for success.
template <typename... Arguments>
int driver(const char* name, Arguments... arguments) {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  auto function = reinterpret_cast<int (*)(Arguments...)>(library ? dlsym(library, name) : nullptr);
  if (function != nullptr && function(arguments...) == 0) return 0;
  const char* parts[] = {name, " failed for the kernel's scratch memory"};
  TVMFFIErrorSetRaisedFromCStrParts("RuntimeError", parts, 2);
  return -1;
}

int release(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  uint64_t held = address;
  address = 0;
  return held == 0 ? 0 : driver("cuMemFreeAsync", held, stream);
}

int take(void*, const TVMFFIAny* arguments, int32_t, TVMFFIAny* result) {
  int device;
  if (release(nullptr, nullptr, 0, nullptr) || driver("cuCtxGetDevice", &device)) return -1;
  stream = TVMFFIEnvGetStream(kDLCUDA, device);
  if (driver("cuMemAllocAsync", &address, size_t(arguments[0].v_int64), stream)) return -1;
  result->type_index = kTVMFFIInt;
  result->v_int64 = address;
  return 0;
}

void offer(const char* hook, TVMFFISafeCallType call) {
  TVMFFIByteArray name{hook, strlen(hook)};
  TVMFFIObjectHandle function = nullptr;
  TVMFFIFunctionGetGlobal(&name, &function);
  if (function == nullptr && TVMFFIFunctionCreate(nullptr, call, nullptr, &function) == 0) {
    TVMFFIFunctionSetGlobal(&name, function, 0);
  }
  TVMFFIObjectDecRef(function);
}

__attribute__((constructor)) void offer_hooks() {
  offer(TAKE_HOOK, take);
  offer(RELEASE_HOOK, release);
}

}  // namespace
