/* libcudart over the driver's public calls. Whatever is not here only succeeds. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <string.h>

#include "standin.h"

#define MAX_DEVICES 8

static CUcontext primary[MAX_DEVICES];
static _Thread_local int current;
static _Thread_local cudaError_t last_error;

/* The codes that the stand-in gives have the same numbers in both interfaces. */
static cudaError_t noted(int code)
{
    last_error = code ?: last_error;
    return code;
}

static int bind_context(void)
{
    return (primary[current] ? 0 : cuDevicePrimaryCtxRetain(&primary[current], current)) ?:
           cuCtxSetCurrent(primary[current]);
}

#define IN_CONTEXT(call) noted(bind_context() ?: (int)(call))
#define ANSWER(place, value) (*(place) = (value), cudaSuccess)

/* Errors and versions */

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text;
    cuGetErrorString((CUresult)error, &text);
    return text;
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaDriverGetVersion(int *version) { return ANSWER(version, STANDIN_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return ANSWER(version, STANDIN_VERSION); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result)
{
    return noted(cuGetProcAddress(name, function, version, flags, (void *)result));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result)
{
    return cudaGetDriverEntryPointByVersion(name, function, STANDIN_VERSION, flags, result);
}

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) { return *count = 0, noted(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int *device) { return ANSWER(device, current); }
cudaError_t cudaSetDevice(int device) { return noted(cuDeviceGet(&current, device) ?: bind_context()); }
cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize()); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return ANSWER(can, 0); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    return noted(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    int value;
#define ASK(name) (cudaDeviceGetAttribute(&value, cudaDevAttr##name, device), value)
#define FILL(field, name) properties->field = ASK(name)
    *properties = (struct cudaDeviceProp){.pciBusID = device + 1};
    for (int axis = 0; axis < 3; axis++) {
        FILL(maxThreadsDim[axis], MaxBlockDimX + axis);
        FILL(maxGridSize[axis], MaxGridDimX + axis);
    }
    FILL(major, ComputeCapabilityMajor);
    FILL(minor, ComputeCapabilityMinor);
    FILL(integrated, Integrated);
    FILL(warpSize, WarpSize);
    FILL(l2CacheSize, L2CacheSize);
    FILL(multiProcessorCount, MultiProcessorCount);
    FILL(maxThreadsPerBlock, MaxThreadsPerBlock);
    FILL(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    FILL(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    FILL(regsPerBlock, MaxRegistersPerBlock);
    FILL(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    FILL(sharedMemPerBlock, MaxSharedMemoryPerBlock);
    FILL(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    FILL(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
    FILL(canMapHostMemory, CanMapHostMemory);
    FILL(unifiedAddressing, UnifiedAddressing);
    FILL(managedMemory, ManagedMemory);
    FILL(memoryPoolsSupported, MemoryPoolsSupported);
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    cuDeviceGetUuid_v2(&properties->uuid, device);
    return noted(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

/* Device memory */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) { return IN_CONTEXT(cuMemGetInfo(free_bytes, total)); }
cudaError_t cudaFree(void *address) { return IN_CONTEXT(address ? cuMemFree((CUdeviceptr)address) : 0); }

cudaError_t cudaMalloc(void **address, size_t size)
{
    *address = NULL;
    return IN_CONTEXT(size ? cuMemAlloc((CUdeviceptr *)address, size) : 0);
}

cudaError_t cudaMallocManaged(void **address, size_t size, unsigned flags)
{
    return IN_CONTEXT(cuMemAllocManaged((CUdeviceptr *)address, size, flags));
}

/* Managed memory is taken as it is written to. */
cudaError_t cudaMemset(void *address, int value, size_t size)
{
    return IN_CONTEXT(cuMemsetD8((CUdeviceptr)address, value, size));
}

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t stream)
{
    return IN_CONTEXT(cuMemAllocAsync((CUdeviceptr *)address, size, stream));
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream)
{
    return IN_CONTEXT(cuMemFreeAsync((CUdeviceptr)address, stream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device)
{
    return noted(cuDeviceGetDefaultMemPool(pool, device));
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) { return IN_CONTEXT(cuMemPoolTrimTo(pool, keep)); }

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
{
    return noted(cuMemPoolGetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
{
    if (attribute != cudaMemPoolAttrReleaseThreshold)
        return cudaSuccess;
    return noted(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value));
}

/* Host memory */

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags)
{
    size = (size | !size) + 0xffff & ~0xffffUL;
    return IN_CONTEXT(cuMemHostAlloc(address, size, flags));
}

cudaError_t cudaMallocHost(void **address, size_t size) { return cudaHostAlloc(address, size, 0); }
cudaError_t cudaFreeHost(void *address) { return IN_CONTEXT(cuMemFreeHost(address)); }
cudaError_t cudaHostUnregister(void *address) { return IN_CONTEXT(cuMemHostUnregister(address)); }
cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned flags) { return ANSWER(address, host); }

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags)
{
    return IN_CONTEXT(cuMemHostRegister(address, size, flags));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address)
{
    enum residence residence = standinResidence(address);
    *attributes = (struct cudaPointerAttributes){
        .type = (enum cudaMemoryType)residence,
        .device = current,
        .devicePointer = (void *)address,
        .hostPointer = residence == ON_DEVICE ? NULL : (void *)address,
    };
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, size);
    else if (kind == cudaMemcpyHostToHost)
        memmove(to, from, size);
    return IN_CONTEXT(0);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream)
{
    return cudaMemcpy(to, from, size, kind);
}

/* Streams and events are distinct names, and always idle. */

static cudaError_t new_name(void *handle)
{
    static _Atomic uintptr_t last = 0x1000;
    *(uintptr_t *)handle = last += 16;
    return IN_CONTEXT(0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return new_name(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return new_name(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int rank) { return new_name(stream); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return new_name(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_name(event); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { return ANSWER(ms, 1); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return IN_CONTEXT(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *rank) { return ANSWER(rank, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, ANSWER(greatest, -5); }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void *data) { return call(data), cudaSuccess; }

/* One stream at a time can be captured, into a graph that holds nothing. */
static cudaStream_t captured;
static unsigned long long captures;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    captures++;
    return ANSWER(&captured, stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    captured = NULL;
    return new_name(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    *status = captured && stream == captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return IN_CONTEXT(0);
}

#if CUDART_VERSION >= 13000 /* CUDA 12's has other arguments, and llama.cpp does not call it */
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count)
{
    if (id)
        *id = captures;
    return cudaStreamIsCapturing(stream, status);
}
#endif

/* Kernels do nothing, but their callers size work and scratch memory by these answers. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
{
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .maxDynamicSharedSizeBytes = 48 << 10,
        .numRegs = 32,
        .ptxVersion = 120,
        .binaryVersion = 120,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared)
{
    return ANSWER(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags)
{
    return ANSWER(blocks, 2);
}

/* Code that nvcc generates keeps this handle, and reads through it. */
void **__cudaRegisterFatBinary(void *image)
{
    static void *module;
    return &module;
}
