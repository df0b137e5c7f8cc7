/* As much of the CUDA runtime, the driver and cuBLAS as torch needs. Device memory is host memory that is charged to
 * the ledger. Kernels do nothing: ops.cpp computes in their place. Any other function of these libraries that torch
 * imports is a generated stub that reports success. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ledger.h"

enum { PAGE = 2 << 20, LARGEST_SHAPES_COPY = 1 << 20 };
enum { INVALID = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_SUCH_DEVICE = 101, NOT_SUPPORTED = 801 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int current, last_error;

static int fail(int error) { return error ? last_error = error : 0; }

static void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__sync_add_and_fetch(&last, 16);
}

/* ---- Devices. A device is CUDA's number, under CUDA_VISIBLE_DEVICES; a card is the ledger's. */

static int card_of[MOST_CARDS], has_context[MOST_CARDS], has_kernels[MOST_CARDS];

/* CUDA's default order is the fastest first, and here the larger card is the faster. */
static int faster_first(const void *left, const void *right) {
    int a = *(const int *)left, b = *(const int *)right;
    return cards[a].total == cards[b].total ? a - b : cards[a].total > cards[b].total ? -1 : 1;
}

static int usable_cards(int *found) {
    int count = 0;
    for (int n = 0, card; (card = nth_card(-1, n)) >= 0; n++)
        if (!cards[card].handle_error) found[count++] = nth_card(card, 0) < 0 ? card : nth_card(card, 0);
    if (strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID")) qsort(found, count, sizeof *found, faster_first);
    return count;
}

static int devices(void) {
    static int visible = -1;
    if (visible >= 0) return visible;
    int usable[MOST_CARDS], count = usable_cards(usable), found = 0, number;
    char *list = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7"), *rest = list;
    for (char *word; found < MOST_CARDS && (word = strsep(&rest, ","));) {
        if (sscanf(word, " %*3[GPUMI]-%4x", &number) == 1 && number < card_count()) card_of[found++] = number;
        else if (sscanf(word, "%d", &number) == 1 && number >= 0 && number < count) card_of[found++] = usable[number];
        else break;
    }
    free(list);
    return visible = found;
}

static int charge_once(int *done, int device, size_t size) {
    pthread_mutex_lock(&mutex);
    done[device] = done[device] || charge(card_of[device], size);
    pthread_mutex_unlock(&mutex);
    return done[device] ? 0 : fail(OUT_OF_MEMORY);
}

static int context(int device) {
    if (device < 0 || device >= devices()) return fail(NO_SUCH_DEVICE);
    return charge_once(has_context, device, cards[card_of[device]].context);
}

/* torch asks this before its first CUDA operation, so ops.cpp is loaded here. */
int cudaGetDeviceCount(int *count) {
    static int is_loaded;
    if (!is_loaded && dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
        is_loaded = 1;
        if (!dlopen(getenv("EMULATED_GPU_OPS"), RTLD_NOW)) fprintf(stderr, "emulator: %s\n", dlerror()), abort();
    }
    return (*count = devices()) ? 0 : fail(NO_DEVICE);
}

int cudaGetDevice(int *device) { return *device = current, 0; }
int cudaSetDevice(int device) { return context(device) ?: (current = device, 0); }
int cudaDeviceSynchronize(void) { return context(current); }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0; }
int cudaDriverGetVersion(int *version) { return *version = 13020, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorString(int error) {
    if (error == NOT_SUPPORTED) return "operation not supported";
    return error == OUT_OF_MEMORY ? "out of memory" : "invalid device ordinal";
}

const char *cudaGetErrorName(int error) {
    return error == OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "cudaErrorInvalidDevice";
}

int cuDeviceGetUuid(cudaUUID_t *uuid, int device) { return *uuid = (cudaUUID_t){{0, card_of[device], 0xbe, 0xef}}, 0; }

/* An A100's, whatever the size. */
int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (device < 0 || device >= devices()) return fail(NO_SUCH_DEVICE);
    *properties = (struct cudaDeviceProp){
        .name = "Emulated GPU", .totalGlobalMem = cards[card_of[device]].usable, .major = 8, .minor = 0,
        .multiProcessorCount = 108, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}, .maxBlocksPerMultiProcessor = 32,
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912, .sharedMemPerMultiprocessor = 167936,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 40 << 20, .unifiedAddressing = 1,
        .pciBusID = card_of[device] + 1};
    return cuDeviceGetUuid(&properties->uuid, device);
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    enum { DRIVER_HAS_VIRTUAL_MEMORY = 102 };
    static const int known[] = {
        [cudaDevAttrMaxThreadsPerBlock] = 1024, [cudaDevAttrWarpSize] = 32, [cudaDevAttrMultiProcessorCount] = 108,
        [cudaDevAttrMaxBlockDimX] = 1024, [cudaDevAttrMaxBlockDimY] = 1024, [cudaDevAttrMaxBlockDimZ] = 64,
        [cudaDevAttrMaxGridDimX] = INT32_MAX, [cudaDevAttrMaxGridDimY] = 65535, [cudaDevAttrMaxGridDimZ] = 65535,
        [cudaDevAttrMaxSharedMemoryPerBlock] = 49152, [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 166912,
        [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 167936, [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
        [cudaDevAttrMaxRegistersPerBlock] = 65536, [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
        [cudaDevAttrMaxBlocksPerMultiprocessor] = 32, [cudaDevAttrComputeCapabilityMajor] = 8,
        [DRIVER_HAS_VIRTUAL_MEMORY] = 1};
    *value = attribute < (int)(sizeof known / sizeof *known) ? known[attribute] : 0;
    return 0;
}

/* ---- Memory */

struct block { char *start; size_t size; int card; };
static void *device_blocks, *pinned_blocks; /* search trees, by address */

static int by_address(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : a->start >= b->start + b->size;
}

static char *map(char *at, size_t size, int protection) {
    at = mmap(at, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
    if (at == MAP_FAILED) perror("emulator: mmap"), abort();
    /* Shapes mode touches few pages, and numeric mode all. */
    madvise(at, size, getenv("EMULATED_GPU_SHAPES") ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    madvise(at, size, MADV_DONTFORK);
    return at;
}

static struct block *new_block(size_t size, int card) {
    return memcpy(malloc(sizeof(struct block)), &(struct block){NULL, size, card}, sizeof(struct block));
}

static struct block *charged_block(int device, size_t size) {
    size = (size + PAGE - 1) / PAGE * PAGE;
    return !context(device) && charge(card_of[device], size) ? new_block(size, card_of[device]) : NULL;
}

static void *insert(void **tree, struct block *block) {
    block->start = map(NULL, block->size, PROT_READ | PROT_WRITE);
    pthread_mutex_lock(&mutex);
    tsearch(block, tree, by_address);
    pthread_mutex_unlock(&mutex);
    return block->start;
}

static struct block *find(void **tree, void *pointer, int removes) {
    pthread_mutex_lock(&mutex);
    struct block **node = tfind(&(struct block){pointer, 1}, tree, by_address), *block = node ? *node : NULL;
    if (block && removes) tdelete(block, tree, by_address), munmap(block->start, block->size);
    pthread_mutex_unlock(&mutex);
    return block;
}

int cuMemRelease(struct block *block) {
    charge(block->card, -block->size);
    free(block);
    return 0;
}

int cudaMalloc(void **pointer, size_t size) {
    struct block *block = charged_block(current, size ?: 1);
    return block ? (*pointer = insert(&device_blocks, block), 0) : fail(OUT_OF_MEMORY);
}

int cudaFree(void *pointer) {
    if (!pointer) return context(current);
    struct block *block = find(&device_blocks, pointer, 1);
    return block ? cuMemRelease(block) : fail(INVALID);
}

int cudaMemGetInfo(size_t *free, size_t *total) {
    return context(current) ?: (*total = cards[card_of[current]].usable, *free = free_on(card_of[current]), 0);
}

int cudaHostAlloc(void **pointer, size_t size) {
    *pointer = insert(&pinned_blocks, new_block(size ?: 1, -1));
    return context(current);
}

int cudaFreeHost(void *pointer) { return free(find(&pinned_blocks, pointer, 1)), 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
    int type = find(&pinned_blocks, pointer, 0)   ? cudaMemoryTypeHost
               : find(&device_blocks, pointer, 0) ? cudaMemoryTypeDevice
                                                  : cudaMemoryTypeUnregistered;
    *attributes = (struct cudaPointerAttributes){type, current, pointer, pointer};
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
    if (size <= LARGEST_SHAPES_COPY || !getenv("EMULATED_GPU_SHAPES")) memmove(to, from, size);
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }

int cudaMemcpyPeerAsync(void *to, int device, const void *from, int peer, size_t size) {
    return cudaMemcpy(to, from, size);
}

/* ---- Virtual memory, for expandable segments */

int cuMemAddressReserve(char **pointer, size_t size) {
    return cards[card_of[current]].has_virtual_memory ? (*pointer = map(NULL, size, PROT_NONE), 0) : NOT_SUPPORTED;
}

int cuMemCreate(struct block **handle, size_t size, const int *properties) {
    enum { DEVICE_FIELD = 3 };
    return (*handle = charged_block(properties[DEVICE_FIELD], size)) ? 0 : OUT_OF_MEMORY;
}

int cuMemAddressFree(char *pointer, size_t size) { return munmap(pointer, size); }
int cuMemMap(char *pointer, size_t size) { return map(pointer, size, PROT_READ | PROT_WRITE), 0; }
int cuMemUnmap(char *pointer, size_t size) { return map(pointer, size, PROT_NONE), 0; }
int cuMemGetAllocationGranularity(size_t *size) { return *size = PAGE, 0; }

/* ---- Kernels, streams and events. The first launch loads kernels, which takes memory outside torch's allocator. */

int cudaLaunchKernel(void) {
    if (has_kernels[current]) return 0;
    return context(current) ?: charge_once(has_kernels, current, cards[card_of[current]].kernels);
}

int __cudaLaunchKernel(void) { return cudaLaunchKernel(); }
int __cudaGetKernel(void **kernel) { return *kernel = new_handle(), 0; }

void *__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes =
        (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return *count = 2, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count) { return *count = 2, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }

#define MAKES_HANDLE(name) int name(void **handle) { return *handle = new_handle(), 0; }
MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return *found = 1, 0;
}

/* ---- The driver */

static int succeed(void) { return 0; }

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(succeed, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name) ?: succeed;
    return status ? *status = 0 : 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) {
    return *flags = 0, *is_active = has_context[device], 0;
}

int cuCtxGetCurrent(void **handle) { return *handle = has_context[current] ? &has_context[current] : NULL, 0; }
int cuDeviceGetCount(int *count) { return *count = devices(), 0; }
int cuDeviceGet(int *handle, int device) { return *handle = device, 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuGetErrorString(int error, const char **text) { return *text = cudaGetErrorString(error), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}
