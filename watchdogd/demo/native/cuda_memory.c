/* Memory that belongs to a context: device, pitched, managed, pinned, arrays and imports. */
#include "driver.h"

#include <stdlib.h>

#define PITCH_BYTES 512               /* each row of a pitched allocation is padded to a multiple of this */
#define MANAGED_PAGE_BYTES (64 << 10) /* managed memory is taken in pages of this size, as each is first touched */
/* These keep an array's size within 64 bits. */
#define ARRAY_SIDE_LIMIT (1 << 18)
#define ARRAY_LEVEL_LIMIT 64

enum { CU_MEM_ATTACH_GLOBAL = 1, CU_MEM_ATTACH_HOST = 2 };
enum {
    CU_AD_FORMAT_UNSIGNED_INT8 = 0x01,
    CU_AD_FORMAT_UNSIGNED_INT16 = 0x02,
    CU_AD_FORMAT_UNSIGNED_INT32 = 0x03,
    CU_AD_FORMAT_SIGNED_INT8 = 0x08,
    CU_AD_FORMAT_SIGNED_INT16 = 0x09,
    CU_AD_FORMAT_SIGNED_INT32 = 0x0a,
    CU_AD_FORMAT_HALF = 0x10,
    CU_AD_FORMAT_FLOAT = 0x20,
};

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

/* Allocate a block that belongs to the current context. */
static CUresult allocate(enum kind kind, uint64_t *address, uint64_t size)
{
    REQUIRE(address);
    struct block *context;
    TRY(current_context(&context));
    struct block *block;
    TRY(block_new(kind, size, context->device, &block));
    block->owner = context;
    block->on_host = kind == PINNED || kind == MANAGED;
    /* Managed memory is taken when it is touched, and imported memory is the exporter's. */
    bool starts_empty = kind == MANAGED || kind == IMPORTED;
    return block_commit(block, starts_empty ? 0 : size, address);
}

static CUresult release(enum kind kind, uint64_t address)
{
    struct block *block = block_at(kind, address);
    REQUIRE(block);
    block_free(block);
    return CUDA_SUCCESS;
}

static uint64_t saturating_mul(uint64_t a, uint64_t b)
{
    uint64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        return UINT64_MAX;
    return product;
}

CUresult free_device_memory(uint64_t address)
{
    if (!address)
        return CUDA_SUCCESS;
    struct block *pooled = block_at(ASYNC, address);
    if (pooled) {
        pool_return(pooled);
        return CUDA_SUCCESS;
    }
    if (release(DEVICE, address) == CUDA_SUCCESS)
        return CUDA_SUCCESS;
    if (release(MANAGED, address) == CUDA_SUCCESS)
        return CUDA_SUCCESS;
    return release(IMPORTED, address);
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
    size_t padded = round_up(width, PITCH_BYTES);
    TRY(allocate(DEVICE, address, saturating_mul(padded, height)));
    *pitch = padded;
    return CUDA_SUCCESS;
}

STUBBED(UNSIGNED, cuMemAllocManaged, uint64_t *address, size_t size, unsigned flags)
{
    BEGIN_CALL;
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return allocate(MANAGED, address, size);
}

/* Take the pages in this part of a managed block that have not been touched before. */
static CUresult take_pages(struct block *block, uint64_t offset, size_t size)
{
    if (!block->range.touched)
        block->range.touched = calloc(block->size / MANAGED_PAGE_BYTES + 1, sizeof(bool));
    if (!block->range.touched)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t first_page = offset / MANAGED_PAGE_BYTES;
    uint64_t last_page = (offset + size - 1) / MANAGED_PAGE_BYTES;
    uint64_t new_pages = 0;
    for (uint64_t page = first_page; page <= last_page; page++) {
        if (!block->range.touched[page])
            new_pages++;
    }
    TRY(hold(block, block->held + new_pages * MANAGED_PAGE_BYTES));
    for (uint64_t page = first_page; page <= last_page; page++)
        block->range.touched[page] = true;
    return CUDA_SUCCESS;
}

static CUresult touch(uint64_t address, size_t size, uint64_t bytes_per_s)
{
    struct block *block = block_overlapping(MANAGED, address, 1);
    REQUIRE(block && size);
    uint64_t offset = address - block->address;
    REQUIRE(size <= block->size - offset);

    const struct config *config = &self.sim.state->config;
    if (config->backing == BACKING_MODULE && config->managed_mapped) {
        bool filled = backing_fill(block, offset, size, bytes_per_s);
        return filled ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
    }
    REQUIRE(!bytes_per_s);
    return take_pages(block, offset, size);
}

/* Simulate a write to a managed range. With a rate, which needs the guest's module, simulate a queued GPU kernel
 * instead, and return at once. */
EXPORT CUresult simTouch(uint64_t address, size_t size, uint64_t bytes_per_s)
{
    BEGIN_CALL;
    return touch(address, size, bytes_per_s);
}

/* This stores nothing. Only managed memory changes by being written to. */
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
    if (!address)
        return CUDA_SUCCESS;
    return release(PINNED, address);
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
    if (release(REGISTRATION, address) != CUDA_SUCCESS)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    return CUDA_SUCCESS;
}

/* An import gives an address and no memory. The handle is not looked at, and pins nothing in the exporter. */
EXPORT CUresult cuIpcOpenMemHandle(uint64_t *address, CUipcMemHandle handle, unsigned flags)
{
    BEGIN_CALL;
    return allocate(IMPORTED, address, HANDLE_SIZE);
}

EXPORT CUresult cuIpcOpenMemHandle_v2(uint64_t *address, CUipcMemHandle handle, unsigned flags)
{
    BEGIN_CALL;
    return allocate(IMPORTED, address, HANDLE_SIZE);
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
    return allocate(IMPORTED, address, HANDLE_SIZE);
}

static unsigned format_bytes(unsigned format)
{
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 0; /* which makes the allocation fail */
    }
}

/* Count the elements of one mipmap level. Each level halves every side, down to 1. */
static uint64_t level_elements(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned level)
{
    uint64_t width = max_u64(shape->width >> level, 1);
    uint64_t height = max_u64(shape->height >> level, 1);
    uint64_t depth = max_u64(shape->depth >> level, 1);
    return width * height * depth;
}

static CUresult create_array(uint64_t *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    REQUIRE(shape && shape->width);
    REQUIRE(levels < ARRAY_LEVEL_LIMIT);
    REQUIRE(shape->width < ARRAY_SIDE_LIMIT && shape->height < ARRAY_SIDE_LIMIT && shape->depth < ARRAY_SIDE_LIMIT);
    REQUIRE(shape->channels == 1 || shape->channels == 2 || shape->channels == 4);
    uint64_t elements = 0;
    for (unsigned level = 0; level < levels; level++)
        elements += level_elements(shape, level);
    return allocate(ARRAY, handle, elements * shape->channels * format_bytes(shape->format));
}

EXPORT CUresult cuArrayCreate_v2(uint64_t *handle, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    BEGIN_CALL;
    REQUIRE(flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {
        .width = flat->width,
        .height = flat->height,
        .format = flat->format,
        .channels = flat->channels,
    };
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
    return create_array(handle, shape, max_u64(levels, 1));
}

static CUresult destroy_array(uint64_t handle)
{
    if (release(ARRAY, handle) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_HANDLE;
    return CUDA_SUCCESS;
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
