/* A stand-in for NVIDIA's driver. Its memory is the host's, and its kernels only write a line to
 * `journal`. Like the real one, it refuses work from a thread that has no context.
 * CUDA_STAND_IN is the compute capability of its two devices, such as 75, or 0 for no device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201 };
enum { WARP_SIZE = 10, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
enum { MAX_PARAMETERS = 96, MAX_NODES = 4096 };

atomic_int device_allocations, pinned_allocations, frees, copies, waits;
atomic_int launches, graphs, graph_launches, patches, modules, opened_devices, double_frees;
/* The tests set these: the most bytes of one allocation, and what to call at each launch. */
size_t largest_allocation = (size_t)16 << 30;
void (*at_launch)(void);
char journal[1 << 22];
int journal_length;

static int primary;
static __thread void *current;

#define IN_CONTEXT(work) return current == &primary ? ((work), SUCCESS) : INVALID_CONTEXT
#define NOTE(...) \
  (journal_length < (int)sizeof journal - 1024 ? journal_length += sprintf(journal + journal_length, __VA_ARGS__) : 0)
#define DOES_NOTHING(name) int name(void) { IN_CONTEXT(0); }
#define ALIAS(name, original) int name() __attribute__((alias(#original)));

static int capability(void) { return atoi(getenv("CUDA_STAND_IN")); }
static int succeed(void) { return SUCCESS; }
static void *allocate(size_t size) {
  return (char *)mmap(0, 256 + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 256;
}
/* The byte before a block marks it as freed. The memory is kept, so that a second free shows. */
static void release(char *block) { block[-1]++ ? double_frees++ : frees++; }

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name) ?: (void *)succeed;
  return SUCCESS;
}
int cuGetErrorName(int status, const char **text) { *text = "CUDA_ERROR"; return SUCCESS; }
int cuGetErrorString(int status, const char **text) {
  *text = status == OUT_OF_MEMORY ? "out of memory" : "invalid device context";
  return SUCCESS;
}

int cuInit(int flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = capability() ? 2 : 0; return SUCCESS; }
int cuDeviceGet(int *device, int number) { *device = number; return SUCCESS; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, device ? "A10" : "A100"); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 1, 16); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = 256 << 20; return SUCCESS; }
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

int cuDevicePrimaryCtxRetain(void **context, int device) {
  opened_devices |= 1 << device, *context = &primary;
  return SUCCESS;
}
int cuCtxGetCurrent(void **context) { *context = current; return SUCCESS; }
int cuCtxSetCurrent(void *context) { current = context; return SUCCESS; }

/* Memory. */

int cuMemAlloc(void **address, size_t size) {
  if (size > largest_allocation) return OUT_OF_MEMORY;
  IN_CONTEXT((device_allocations++, *address = allocate(size)));
}
int cuMemHostAlloc(void **address, size_t size) { IN_CONTEXT((pinned_allocations++, *address = allocate(size))); }
int cuMemHostGetDevicePointer(void **address, void *host) { IN_CONTEXT(*address = host); }
int cuMemFree(void *address) { IN_CONTEXT(release(address)); }
int cuMemcpyAsync(void *target, void *source, size_t size) { IN_CONTEXT((copies++, memcpy(target, source, size))); }
int cuMemPoolCreate(void **pool) { IN_CONTEXT(*pool = &primary); }
DOES_NOTHING(cuMemPoolSetAttribute)
ALIAS(cuMemAlloc_v2, cuMemAlloc) ALIAS(cuMemAllocFromPoolAsync, cuMemAlloc)
ALIAS(cuMemFree_v2, cuMemFree) ALIAS(cuMemFreeAsync, cuMemFree) ALIAS(cuMemFreeHost, cuMemFree)
ALIAS(cuMemcpyHtoDAsync, cuMemcpyAsync) ALIAS(cuMemcpyHtoDAsync_v2, cuMemcpyAsync)
ALIAS(cuMemcpyDtoHAsync_v2, cuMemcpyAsync)

#define MEMSET(bits) \
  int cuMemsetD##bits##Async(uint##bits##_t *target, uint##bits##_t value, size_t count) { \
    while (count--) target[count] = value; \
    IN_CONTEXT(0); \
  }
MEMSET(8) MEMSET(16) MEMSET(32)

/* Streams and events. The stream 13 is being captured. */

int cuStreamCreate(void **stream) { IN_CONTEXT(*stream = &primary); }
int cuStreamSynchronize(void) { IN_CONTEXT(waits++); }
int cuStreamIsCapturing(size_t stream, int *status) { IN_CONTEXT(*status = stream == 13); }
int cuStreamWaitEvent(size_t stream, size_t *event) {
  IN_CONTEXT(stream < 100 && NOTE("stream %zu follows %zu\n", stream, *event));
}
int cuEventCreate(void **event) { IN_CONTEXT(*event = calloc(1, sizeof(size_t))); }
int cuEventRecord(size_t *event, size_t stream) { IN_CONTEXT(*event = stream); }
int cuEventElapsedTime(float *milliseconds) { IN_CONTEXT(*milliseconds = 0.001f); }
DOES_NOTHING(cuEventDestroy_v2)
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { IN_CONTEXT(function(data)); }

/* Kernels. A function knows the sizes of its parameters from the PTX. */

typedef struct { char *name; int count, sizes[MAX_PARAMETERS]; } Function;
typedef struct { Function *function; unsigned numbers[7]; void **parameters, **extra; } Launch;
typedef struct { Launch launch; uint64_t values[MAX_PARAMETERS]; } Node;
typedef struct { int count; Node nodes[MAX_NODES]; } Graph;

int cuModuleLoadData(void **module, const char *ptx) { IN_CONTEXT((modules++, *module = strdup(ptx))); }
int cuModuleUnload(void *module) { IN_CONTEXT((modules--, free(module))); }
ALIAS(cuModuleLoadDataEx, cuModuleLoadData)
DOES_NOTHING(cuFuncSetAttribute)

int cuModuleGetFunction(Function **found, const char *ptx, const char *name) {
  Function *function = *found = calloc(1, sizeof(Function));
  char start[512];
  sprintf(start, ".entry %s(", function->name = strdup(name));
  const char *at = strstr(ptx, start), *end = strchr(at, ')');
  while ((at = strstr(at + 1, ".param .")) && at < end) function->sizes[function->count++] = atoi(at + 9) / 8;
  IN_CONTEXT(0);
}

static void describe(Node *node, const Launch *launch) {
  *node = (Node){*launch};
  for (int at = 0; at < launch->function->count; at++)
    memcpy(&node->values[at], launch->parameters[at], launch->function->sizes[at]);
}

static void run(const Node *node, size_t stream) {
  const Function *function = node->launch.function;
  launches++;
  NOTE("%s on %zu", function->name, stream < 100 ? stream : 0);
  for (int at = 0; at < 7; at++) NOTE(" %u", node->launch.numbers[at]);
  for (int at = 0; at < function->count; at++) NOTE(function->sizes[at] == 8 ? " @%lu" : " %lu", node->values[at]);
  NOTE("\n");
  if (at_launch) at_launch();
}

void interrupt(void) { raise(SIGINT); }

int cuLaunchKernel(Function *function, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e,
                   unsigned f, unsigned shared, size_t stream, void **parameters) {
  Node node;
  describe(&node, &(Launch){function, {a, b, c, d, e, f, shared}, parameters});
  IN_CONTEXT(run(&node, stream));
}

int cuGraphCreate(Graph **graph) { IN_CONTEXT((graphs++, *graph = calloc(1, sizeof(Graph)))); }
int cuGraphDestroy(Graph *graph) { IN_CONTEXT((graphs--, free(graph))); }
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) { IN_CONTEXT(*executable = graph); }
DOES_NOTHING(cuGraphExecDestroy)
int cuGraphAddEventRecordNode(void **node) { IN_CONTEXT(*node = &primary); }
int cuGraphAddKernelNode(Node **node, Graph *graph, void **before, size_t count, const Launch *launch) {
  IN_CONTEXT(describe(*node = &graph->nodes[graph->count++], launch));
}
int cuGraphExecKernelNodeSetParams(Graph *graph, Node *node, const Launch *launch) {
  IN_CONTEXT((patches++, describe(node, launch)));
}
int cuGraphLaunch(Graph *graph, size_t stream) {
  for (int at = 0; at < graph->count; at++) run(&graph->nodes[at], stream);
  IN_CONTEXT(graph_launches++);
}
