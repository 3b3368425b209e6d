/* What torch asks of the driver besides memory. Compiled into the simulated libcuda. */
#include "driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

#define NOT_SUPPORTED 801

enum attribute { INTEGRATED = 18 };
enum function_attribute { MOST_THREADS };
enum pool_attribute { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_PEAK, USED_NOW, USED_PEAK };

/* A GB10's, by CUdevice_attribute. */
static const int attributes[] = {
    [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, /* threads in a block */
    [5] = INT32_MAX, [6] = 65535, [7] = 65535,    /* blocks in a grid */
    [8] = 48 << 10, [81] = 100 << 10, [97] = 99 << 10, /* shared memory */
    [10] = 32, [12] = 65536, [16] = 48, [38] = 24 << 20, [39] = 1536, [82] = 65536, [106] = 24, /* processors */
    [75] = 12, [76] = 1,                          /* compute capability */
    [19] = 1, [41] = 1, [83] = 1, [102] = 1, [103] = 1, [115] = 1, /* mapped, managed, virtual and pooled memory */
};

/* The simulator's addresses are only names, but programs write to pinned ones. So the linker sends its calls of
 * block_commit here, which puts pages behind them. The pages stay for the next block that gets the address. */
CUresult __real_block_commit(struct block *block, uint64_t bytes, uint64_t *address);

CUresult __wrap_block_commit(struct block *block, uint64_t bytes, uint64_t *address)
{
    TRY(__real_block_commit(block, bytes, address));
    if (block->kind != PINNED)
        return CUDA_SUCCESS;
    uint64_t span = getpagesize();
    while (span < block->size)
        span *= 2;
    int kind = MAP_FIXED_NOREPLACE | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *pages = mmap((void *)(block->address & -span), span, PROT_READ | PROT_WRITE, kind, -1, 0);
    if (pages == MAP_FAILED && errno != EEXIST)
        abort();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int *version)
{
    *version = STANDIN_VERSION;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorString(int code, const char **text)
{
    *text = !code ? "no error" : code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error of the stand-in";
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorName(int code, const char **text) { return cuGetErrorString(code, text); }

/* NVIDIA's own runtime needs these private tables, and so fails cleanly here. */
EXPORT CUresult cuGetExportTable(const void **table, const void *id) { return NOT_SUPPORTED; }

EXPORT CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *missing)
{
    char newer[128];
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(library, newer) ?: dlsym(library, name);
    if (missing)
        *missing = !*function;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int *value, unsigned attribute, int device)
{
    BEGIN_CALL;
    *value = attribute < sizeof attributes / sizeof *attributes ? attributes[attribute] : 0;
    if (attribute == INTEGRATED)
        *value = !self.sim.state->config.discrete;
    return check_device(device);
}

EXPORT CUresult cuDeviceGetName(char *name, int size, int device)
{
    snprintf(name, size, "NVIDIA GB10");
    return CUDA_SUCCESS;
}

/* The bytes of UUID_FORMAT. */
EXPORT CUresult cuDeviceGetUuid_v2(unsigned char *uuid, int device)
{
    BEGIN_CALL;
    TRY(check_device(device));
    memcpy(uuid, (unsigned char[16]){0x51, 0xa0, [6] = 0x40, [8] = 0x80, [15] = self.devices[device]}, 16);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    BEGIN_CALL;
    TRY(check_device(device));
    *flags = 0;
    *active = self.primary[device] && self.primary[device]->active;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(int *device)
{
    BEGIN_CALL;
    struct block *context;
    TRY(current_context(&context));
    *device = context->device;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetAllocationGranularity(size_t *size, const void *properties, int option)
{
    *size = 2 << 20;
    return CUDA_SUCCESS;
}

/* The simulator keeps no peaks, so they read as the present values. */
EXPORT CUresult cuMemPoolGetAttribute(uint64_t handle, int attribute, uint64_t *value)
{
    BEGIN_CALL;
    struct block *pool = block_at(POOL, handle);
    REQUIRE(pool && attribute >= RELEASE_THRESHOLD && attribute <= USED_PEAK);
    *value = attribute == RELEASE_THRESHOLD ? pool->pool.threshold : attribute < USED_NOW ? pool->held : pool->pool.used;
    return CUDA_SUCCESS;
}

EXPORT enum residence standinResidence(const void *pointer)
{
    BEGIN_CALL;
    uint64_t address = (uint64_t)pointer;
    if (block_overlapping(PINNED, address, 1) || block_overlapping(REGISTRATION, address, 1))
        return ON_HOST;
    if (block_overlapping(DEVICE, address, 1) || block_overlapping(ASYNC, address, 1))
        return ON_DEVICE;
    return block_overlapping(MAPPING, address, 1) ? ON_DEVICE : UNKNOWN;
}

/* Streams are always idle. JAX learns by this that a copy is done. */
EXPORT CUresult cuLaunchHostFunc(void *stream, void (*call)(void *), void *data)
{
    call(data);
    return CUDA_SUCCESS;
}

/* XLA checks that its modules and kernels have handles. */
static char loaded_code;

EXPORT CUresult cuModuleLoadFatBinary(void **module, const void *image)
{
    *module = &loaded_code;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(void **function, void *module, const char *name)
{
    *function = &loaded_code;
    return CUDA_SUCCESS;
}

/* Triton checks each kernel that it has compiled against these. */
EXPORT CUresult cuFuncGetAttribute(int *value, enum function_attribute attribute, void *function)
{
    *value = attribute == MOST_THREADS ? 1024 : 0;
    return CUDA_SUCCESS;
}
