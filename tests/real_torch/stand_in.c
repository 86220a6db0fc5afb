/* Stands in for libcudart's device calls and for libcuda, so that a CUDA build of torch runs its own allocators, locks
 * and error texts with no GPU. It is preloaded. It has one device, whose memory is the host's, and it runs no kernel.
 * Error texts still come from the real libcudart. A call that is not here fails there, for lack of a driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define __DOXYGEN_ONLY__ /* NVIDIA's wheels lack the compiler's headers, which only define the next three */
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#include <driver_types.h>

#define TOTAL (15360ull << 20)
#define PAGE (2ull << 20)
#define MOST_BLOCKS 65536
#define ALIAS(name, target) __typeof__(target) name __attribute__((alias(#target)));
#define SUCCEEDS(name) int name(void) { return 0; }

/* ---- What the tests set and read. ---- */

int launch_error;             /* every kernel launch fails with this */
long launches;
const void *read_back;        /* what a copy to the host of this size delivers, in place of a kernel's result */
size_t read_back_size;

/* ---- The device. ---- */

static __thread int last_error;
static int has_context;

static int fail(int code) { return last_error = code; }

int cudaGetLastError(void) { int code = last_error; last_error = 0; return code; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetDeviceCount(int *out) { *out = 1; return 0; }
int cudaGetDevice(int *out) { *out = 0; return 0; }
int cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : 0; }
int cudaDriverGetVersion(int *out) { *out = 99000; return 0; }
int cudaDeviceGetAttribute(int *out, int attribute, int device) { *out = attribute != cudaDevAttrIntegrated; return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){
        .name = "Tesla T4", .major = 7, .minor = 5, .totalGlobalMem = TOTAL, .multiProcessorCount = 40, .warpSize = 32,
        .pciBusID = 0x1b, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1024, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535}};
    return 0;
}
ALIAS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

/* ---- Memory. ---- */

static struct { void *address; size_t size; } blocks[MOST_BLOCKS];
static _Atomic size_t used, block_count;
static size_t pool_used, pool_peak;

static void *address_range(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int take(size_t size) {
    has_context = 1;
    if (used + size > TOTAL) return cudaErrorMemoryAllocation;
    used += size;
    return 0;
}

static size_t give_back(void *address) {
    for (size_t n = 0; address && n < MOST_BLOCKS && n < block_count; n++)
        if (blocks[n].address == address) {
            blocks[n].address = NULL;
            munmap(address, blocks[n].size);
            used -= blocks[n].size;
            return blocks[n].size;
        }
    return 0;
}

int cudaMalloc(void **out, size_t size) {
    if (take(size)) return fail(cudaErrorMemoryAllocation);
    size_t n = block_count++ % MOST_BLOCKS;
    blocks[n].size = size;
    *out = blocks[n].address = address_range(size);
    return 0;
}
int cudaFree(void *address) { give_back(address); return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { has_context = 1, *free = TOTAL - used, *total = TOTAL; return 0; }
int cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, void *stream) {
    memcpy(target, kind == cudaMemcpyDeviceToHost && size == read_back_size ? read_back : source, size);
    return 0;
}

/* For backend:cudaMallocAsync. The pool keeps nothing that has been freed. */
int cudaMallocAsync(void **out, size_t size, void *stream) {
    if (cudaMalloc(out, size)) return last_error;
    if ((pool_used += size) > pool_peak) pool_peak = pool_used;
    return 0;
}
int cudaFreeAsync(void *address, void *stream) { pool_used -= give_back(address); return 0; }
int cudaDeviceGetDefaultMemPool(void **out, int device) { *out = &pool_used; return 0; }
static int is_peak(int attribute) {
    return attribute == cudaMemPoolAttrReservedMemHigh || attribute == cudaMemPoolAttrUsedMemHigh;
}
int cudaMemPoolGetAttribute(void *pool, int attribute, size_t *out) {
    *out = is_peak(attribute) ? pool_peak : pool_used;
    return 0;
}
int cudaMemPoolSetAttribute(void *pool, int attribute, void *value) {
    if (is_peak(attribute)) pool_peak = pool_used;
    return 0;
}
int cudaDeviceGetGraphMemAttribute(int device, int attribute, size_t *out) { *out = 0; return 0; }
SUCCEEDS(cudaDeviceSetGraphMemAttribute)
SUCCEEDS(cudaMemPoolTrimTo)

/* For expandable_segments. A handle is the size of its memory. */
int cuMemAddressReserve(void **out, size_t size) { *out = address_range(size); return 0; }
int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }
int cuMemCreate(size_t *handle, size_t size) { *handle = size; return take(size); }
int cuMemRelease(size_t handle) { used -= handle; return 0; }
int cuMemGetAllocationGranularity(size_t *out) { *out = PAGE; return 0; }
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)

/* Two pluggable allocators: a plain one, as RMM's is, and one that calls into Python, as vLLM's sleep mode does. */
void *plain_malloc(size_t size, int device, void *stream) {
    void *address = NULL;
    cudaMalloc(&address, size);
    return address;
}
void plain_free(void *address, size_t size, int device, void *stream) { give_back(address); }
void *malloc_with_gil(size_t size, int device, void *stream) {
    int state = ((int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Ensure"))();
    ((void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release"))(state);
    return plain_malloc(size, device, stream);
}

/* ---- Streams and kernels. ---- */

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -3; return 0; }
int cudaStreamCreateWithPriority(void **out, unsigned flags, int priority) { *out = malloc(1); return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return 0; }
ALIAS(cudaStreamGetCaptureInfo, cudaStreamIsCapturing)
ALIAS(cudaStreamGetCaptureInfo_v2, cudaStreamIsCapturing)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventDestroy)

SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
int __cudaGetKernel(const void **out, const void *function) { *out = function; return 0; }
int cudaLaunchKernel(void) { launches++; return fail(launch_error); }
ALIAS(__cudaLaunchKernel, cudaLaunchKernel)

/* ---- The driver's own API, as far as torch needs it. ---- */

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
ALIAS(cuDriverGetVersion, cudaDriverGetVersion)
int cuDeviceGetCount(int *out) { return has_context ? cudaGetDeviceCount(out) : cudaErrorInitializationError; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return 0; }
int cuDeviceGetUuid(char *out, int device) { memset(out, 0, 16); return 0; }
int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = 0; return 0; }
int cuCtxGetCurrent(void **out) { *out = &has_context; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = has_context; return 0; }

int cuGetErrorString(int code, const char **out) { *out = "an error of the stand-in"; return 0; }

static int unsupported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, long flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
int cudaGetDriverEntryPoint(const char *name, void **out, long flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, out, 0, flags, status);
}
