/* Memory that belongs to a context: device, pitched, managed, pinned, arrays and imports. */
#include "driver.h"

#include <stdlib.h>

#define PITCH_BYTES 512
#define MANAGED_PAGE_BYTES (64 << 10)

typedef struct {
    char reserved[64];
} CUipcMemHandle;
typedef struct {
    size_t width, height;
    unsigned format, channels;
} CUDA_ARRAY_DESCRIPTOR;
typedef struct {
    size_t width, height, depth;
    unsigned format, channels, flags;
} CUDA_ARRAY3D_DESCRIPTOR;

static CUresult allocate(enum kind kind, uint64_t *address, uint64_t size)
{
    REQUIRE(address);
    struct block *context, *block;
    TRY(current_context(&context));
    TRY(block_new(kind, size, context->device, &block));
    block->owner = context;
    block->on_host = kind == PINNED || kind == MANAGED;
    return block_commit(block, kind == MANAGED || kind == IMPORTED ? 0 : size, address);
}

static CUresult release(enum kind kind, uint64_t address)
{
    struct block *block = block_at(kind, address);
    REQUIRE(block);
    block_free(block);
    return CUDA_SUCCESS;
}

static uint64_t product(uint64_t a, uint64_t b)
{
    uint64_t result;
    return __builtin_mul_overflow(a, b, &result) ? UINT64_MAX : result;
}

CUresult free_device_memory(uint64_t address)
{
    struct block *pooled = block_at(ASYNC, address);
    if (pooled)
        pool_return(pooled);
    else if (address && release(DEVICE, address) && release(MANAGED, address))
        return release(IMPORTED, address);
    return CUDA_SUCCESS;
}

STUBBED(SIGNED, cuMemAlloc_v2, uint64_t *address, size_t size)
{
    BEGIN_CALL;
    return allocate(DEVICE, address, size);
}

STUBBED(UNSIGNED, cuMemAllocPitch_v2, uint64_t *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
    BEGIN_CALL;
    REQUIRE(pitch && (element == 4 || element == 8 || element == 16));
    size_t padded = (width + PITCH_BYTES - 1) & -PITCH_BYTES;
    TRY(allocate(DEVICE, address, product(padded, height)));
    *pitch = padded;
    return CUDA_SUCCESS;
}

STUBBED(UNSIGNED, cuMemAllocManaged, uint64_t *address, size_t size, unsigned flags)
{
    BEGIN_CALL;
    REQUIRE(flags == 1 || flags == 2);
    return allocate(MANAGED, address, size);
}

/* Takes the pages of this part of a managed range that are not yet taken. */
static CUresult touch(uint64_t address, size_t size, uint64_t bytes_per_s)
{
    struct block *block = block_overlapping(MANAGED, address, 1);
    REQUIRE(block && size && size <= block->address + block->size - address);
    if (self.sim.state->config.backing == BACKING_MODULE && self.sim.state->config.managed_mapped)
        return backing_fill(block, address - block->address, size, bytes_per_s) ? 0 : CUDA_ERROR_OPERATING_SYSTEM;
    REQUIRE(!bytes_per_s);
    if (!block->range.touched && !(block->range.touched = calloc(block->size / MANAGED_PAGE_BYTES + 1, 1)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t offset = address - block->address, fresh = 0;
    uint64_t first = offset / MANAGED_PAGE_BYTES, last = (offset + size - 1) / MANAGED_PAGE_BYTES;
    for (uint64_t page = first; page <= last; page++)
        fresh += !block->range.touched[page];
    TRY(hold(block, block->held + fresh * MANAGED_PAGE_BYTES));
    for (uint64_t page = first; page <= last; page++)
        block->range.touched[page] = 1;
    return CUDA_SUCCESS;
}

/* Stands for writing to a managed range. With a rate, which only the guest's module can play, it stands for a queued
 * GPU kernel, and returns at once. */
EXPORT CUresult simTouch(uint64_t address, size_t size, uint64_t bytes_per_s)
{
    BEGIN_CALL;
    return touch(address, size, bytes_per_s);
}

/* Nothing is stored. Only managed memory changes by being written to. */
EXPORT CUresult cuMemsetD8_v2(uint64_t address, unsigned char value, size_t size)
{
    BEGIN_CALL;
    if (size && block_overlapping(MANAGED, address, 1))
        return touch(address, size, 0);
    REQUIRE(address || !size);
    return CUDA_SUCCESS;
}

STUBBED(SIGNED, cuMemFree_v2, uint64_t address)
{
    BEGIN_CALL;
    return free_device_memory(address);
}
EXPORT CUresult cuMemAllocHost_v2(uint64_t *address, size_t size)
{
    BEGIN_CALL;
    return allocate(PINNED, address, size);
}
STUBBED(UNSIGNED, cuMemFreeHost, uint64_t address)
{
    BEGIN_CALL;
    return address ? release(PINNED, address) : CUDA_SUCCESS;
}

SIGNED_EXPORT CUresult cuMemHostAlloc(uint64_t *address, size_t size, unsigned flags)
{
    BEGIN_CALL;
    return allocate(PINNED, address, size);
}

EXPORT CUresult cuMemHostRegister_v2(uint64_t address, size_t size, unsigned flags)
{
    BEGIN_CALL;
    REQUIRE(address && size);
    struct block *context;
    TRY(current_context(&context));
    struct block *block = block_place(REGISTRATION, address, size);
    if (!block)
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    block->owner = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostUnregister(uint64_t address)
{
    BEGIN_CALL;
    return release(REGISTRATION, address) ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED : CUDA_SUCCESS;
}

/* An import gives an address and no memory. The handle is not looked at, and pins nothing in the exporter. */
EXPORT CUresult cuIpcOpenMemHandle(uint64_t *address, CUipcMemHandle handle, unsigned flags)
{
    BEGIN_CALL;
    return allocate(IMPORTED, address, 1);
}

EXPORT CUresult cuIpcOpenMemHandle_v2(uint64_t *address, CUipcMemHandle handle, unsigned flags)
{
    BEGIN_CALL;
    return allocate(IMPORTED, address, 1);
}

EXPORT CUresult cuIpcCloseMemHandle(uint64_t address)
{
    BEGIN_CALL;
    return release(IMPORTED, address);
}

EXPORT CUresult cuMemPoolImportPointer(uint64_t *address, uint64_t pool, void *data)
{
    BEGIN_CALL;
    REQUIRE(data && block_at(POOL, pool));
    return allocate(IMPORTED, address, 1);
}

static unsigned format_bytes(unsigned format)
{
    switch (format) {
    case 0x01:
    case 0x08: return 1;
    case 0x02:
    case 0x09:
    case 0x10: return 2;
    case 0x03:
    case 0x0a:
    case 0x20: return 4;
    default: return 0;
    }
}

static CUresult create_array(uint64_t *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    REQUIRE(shape && shape->width && levels < 64 && (shape->width | shape->height | shape->depth) < 1 << 18);
    REQUIRE(shape->channels == 1 || shape->channels == 2 || shape->channels == 4);
    uint64_t elements = 0;
    for (unsigned level = 0; level < levels; level++)
        elements +=
            (shape->width >> level ?: 1) * (shape->height >> level ?: 1) * (shape->depth >> level ?: 1);
    return allocate(ARRAY, handle, elements * shape->channels * format_bytes(shape->format));
}

EXPORT CUresult cuArrayCreate_v2(uint64_t *handle, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    BEGIN_CALL;
    REQUIRE(flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->width, flat->height, 0, flat->format, flat->channels};
    return create_array(handle, &shape, 1);
}

SIGNED_EXPORT CUresult cuArray3DCreate_v2(uint64_t *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    BEGIN_CALL;
    return create_array(handle, shape, 1);
}

EXPORT CUresult cuMipmappedArrayCreate(uint64_t *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                       unsigned levels)
{
    BEGIN_CALL;
    return create_array(handle, shape, levels ?: 1);
}

static CUresult destroy_array(uint64_t handle)
{
    return release(ARRAY, handle) ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

EXPORT CUresult cuArrayDestroy(uint64_t handle)
{
    BEGIN_CALL;
    return destroy_array(handle);
}
EXPORT CUresult cuMipmappedArrayDestroy(uint64_t handle)
{
    BEGIN_CALL;
    return destroy_array(handle);
}
