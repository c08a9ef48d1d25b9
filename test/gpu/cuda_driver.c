/* A stand-in for NVIDIA's driver. Its memory is the host's, and its kernels do nothing.
 * Like the real one, it refuses work from a thread that has no context.
 * CUDA_STAND_IN is the compute capability of its one device, such as 75, or 0 for no device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_CONTEXT = 201 };
enum { WARP_SIZE = 10, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };

atomic_int device_allocations, pinned_allocations, copies, launches;
static int primary;
static __thread void *current;

#define IN_CONTEXT(work) return current == &primary ? ((work), SUCCESS) : INVALID_CONTEXT

static int capability(void) { return atoi(getenv("CUDA_STAND_IN")); }
static int succeed(void) { return SUCCESS; }
static void *allocate(size_t size) { return aligned_alloc(256, (size + 255) / 256 * 256); }

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name) ?: (void *)succeed;
  return SUCCESS;
}
int cuGetErrorName(int status, const char **text) { *text = "CUDA_ERROR_INVALID_CONTEXT"; return SUCCESS; }
int cuGetErrorString(int status, const char **text) { *text = "invalid device context"; return SUCCESS; }

int cuInit(int flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = capability() != 0; return SUCCESS; }
int cuDeviceGet(int *device, int number) { *device = number; return SUCCESS; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, "Stand-in"); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 1, 16); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)16 << 30; return SUCCESS; }
int cuDeviceGetAttribute(int *value, int what, int device) {
  switch (what) {
    case WARP_SIZE: *value = 32; break;
    case MAJOR: *value = capability() / 10; break;
    case MINOR: *value = capability() % 10; break;
    case SHARED_BYTES: *value = (capability() < 80 ? 64 : capability() == 90 ? 227 : 99) << 10; break;
    default: *value = 1024;
  }
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &primary; return SUCCESS; }
int cuCtxGetCurrent(void **context) { *context = current; return SUCCESS; }
int cuCtxSetCurrent(void *context) { current = context; return SUCCESS; }

int cuMemAlloc(void **address, size_t size) { IN_CONTEXT((device_allocations++, *address = allocate(size))); }
int cuMemAllocFromPoolAsync(void **address, size_t size) { return cuMemAlloc(address, size); }
int cuMemHostAlloc(void **address, size_t size) { IN_CONTEXT((pinned_allocations++, *address = allocate(size))); }
int cuMemHostGetDevicePointer(void **address, void *host) { IN_CONTEXT(*address = host); }
int cuMemFree(void *address) { IN_CONTEXT(free(address)); }
int cuMemFreeHost(void *address) { return cuMemFree(address); }
int cuMemcpyAsync(void *target, void *source, size_t size) { IN_CONTEXT((copies++, memcpy(target, source, size))); }
int cuMemcpyHtoDAsync(void *target, void *source, size_t size) { return cuMemcpyAsync(target, source, size); }

int cuStreamCreate(void **stream) { IN_CONTEXT(*stream = &primary); }
int cuEventCreate(void **event) { IN_CONTEXT(*event = &primary); }
int cuModuleLoadDataEx(void **module) { IN_CONTEXT(*module = &primary); }
int cuModuleGetFunction(void **function) { IN_CONTEXT(*function = &primary); }
int cuLaunchKernel(void) { IN_CONTEXT(launches++); }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { IN_CONTEXT(function(data)); }
