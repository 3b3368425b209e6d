/* Stream-ordered allocation. A pool keeps what is freed until it is trimmed or synchronised. */
#include "driver.h"

#define CU_MEMPOOL_ATTR_RELEASE_THRESHOLD 4

/* CUmemLocation */
struct location {
    int type;
    int id;
};

/* Find a pool that has not been destroyed. */
static struct block *live_pool(uint64_t handle)
{
    struct block *pool = block_at(POOL, handle);
    if (!pool || pool->pool.destroyed)
        return NULL;
    return pool;
}

static CUresult default_pool(int device, struct block **pool)
{
    TRY(check_device(device));
    if (!self.default_pool[device])
        TRY(block_new(POOL, HANDLE_SIZE, device, &self.default_pool[device]));
    *pool = self.default_pool[device];
    return CUDA_SUCCESS;
}

/* Shrink a pool to `keep` bytes, but never below what its allocations use. */
static void trim(struct block *pool, uint64_t keep)
{
    uint64_t kept = min_u64(keep, pool->held);
    hold(pool, max_u64(kept, pool->pool.used));
}

static CUresult allocate_from_pool(uint64_t *address, size_t size, struct block *pool)
{
    REQUIRE(address && pool);
    struct block *block;
    if (pool->managed) { /* its allocations take memory when touched, like any managed ones */
        TRY(block_new(MANAGED, size, pool->device, &block));
        block->on_host = true;
        return block_commit(block, 0, address);
    }
    TRY(block_new(ASYNC, size, pool->device, &block));
    uint64_t used = pool->pool.used + size;
    if (hold(pool, max_u64(used, pool->held)) != CUDA_SUCCESS) {
        block_free(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    pool->pool.used = used;
    block->owner = pool;
    *address = block->address;
    return CUDA_SUCCESS;
}

static CUresult allocate_from_default_pool(uint64_t *address, size_t size)
{
    struct block *context;
    TRY(current_context(&context));
    struct block *pool;
    TRY(default_pool(context->device, &pool));
    return allocate_from_pool(address, size, pool);
}

void pool_return(struct block *allocation)
{
    struct block *pool = allocation->owner;
    pool->pool.used -= allocation->size;
    block_free(allocation);
    if (pool->pool.destroyed && !pool->pool.used)
        block_free(pool);
}

static CUresult synchronize(void)
{
    EACH_BLOCK(pool, POOL)
        trim(pool, pool->pool.threshold);
    return CUDA_SUCCESS;
}

STUBBED(SIGNED, cuMemAllocAsync, uint64_t *address, size_t size, void *stream)
{
    BEGIN_CALL;
    return allocate_from_default_pool(address, size);
}

STUBBED(UNSIGNED, cuMemAllocAsync_ptsz, uint64_t *address, size_t size, void *stream)
{
    BEGIN_CALL;
    return allocate_from_default_pool(address, size);
}

STUBBED(UNSIGNED, cuMemAllocFromPoolAsync, uint64_t *address, size_t size, uint64_t pool, void *stream)
{
    BEGIN_CALL;
    return allocate_from_pool(address, size, live_pool(pool));
}

SIGNED_EXPORT CUresult cuMemAllocFromPoolAsync_ptsz(uint64_t *address, size_t size, uint64_t pool,
                                                    void *stream)
{
    BEGIN_CALL;
    return allocate_from_pool(address, size, live_pool(pool));
}

STUBBED(UNSIGNED, cuMemFreeAsync, uint64_t address, void *stream)
{
    BEGIN_CALL;
    return free_device_memory(address);
}

STUBBED(UNSIGNED, cuMemFreeAsync_ptsz, uint64_t address, void *stream)
{
    BEGIN_CALL;
    return free_device_memory(address);
}

EXPORT CUresult cuCtxSynchronize(void)
{
    BEGIN_CALL;
    return synchronize();
}

EXPORT CUresult cuStreamSynchronize(void *stream)
{
    BEGIN_CALL;
    return synchronize();
}

EXPORT CUresult cuDeviceGetDefaultMemPool(uint64_t *handle, int device)
{
    BEGIN_CALL;
    REQUIRE(handle);
    struct block *pool;
    TRY(default_pool(device, &pool));
    *handle = pool->address;
    return CUDA_SUCCESS;
}

/* Return where the default pool of the same sort as `pool` is kept. */
static struct block **default_pool_like(const struct block *pool)
{
    if (pool->managed)
        return &self.default_managed_pool;
    if (pool->on_host)
        return &self.default_host_pool;
    return &self.default_pool[pool->device];
}

/* Find the default pool for a location and a type of allocation, or make it. */
static CUresult default_pool_at(uint64_t *handle, const struct location *location, int type)
{
    REQUIRE(handle && location);
    /* Making a pool checks the location, and tells which sort of pool is meant. */
    struct properties properties = {.type = type, .location_type = location->type, .location_id = location->id};
    struct block *new_pool;
    TRY(block_located(POOL, HANDLE_SIZE, &properties, &new_pool));
    struct block **pool = default_pool_like(new_pool);
    if (*pool)
        block_free(new_pool);
    else
        *pool = new_pool;
    *handle = (*pool)->address;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetDefaultMemPool(uint64_t *handle, const struct location *location, int type)
{
    BEGIN_CALL;
    return default_pool_at(handle, location, type);
}

SIGNED_EXPORT CUresult cuMemGetMemPool(uint64_t *handle, const struct location *location, int type)
{
    BEGIN_CALL;
    return default_pool_at(handle, location, type);
}

EXPORT CUresult cuMemPoolCreate(uint64_t *handle, const struct properties *properties)
{
    BEGIN_CALL;
    REQUIRE(handle);
    struct block *pool;
    TRY(block_located(POOL, HANDLE_SIZE, properties, &pool));
    return block_commit(pool, 0, handle);
}

EXPORT CUresult cuMemPoolSetAttribute(uint64_t handle, int attribute, const uint64_t *value)
{
    BEGIN_CALL;
    struct block *pool = live_pool(handle);
    REQUIRE(pool && value && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    pool->pool.threshold = *value;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolTrimTo(uint64_t handle, size_t keep)
{
    BEGIN_CALL;
    struct block *pool = live_pool(handle);
    REQUIRE(pool);
    trim(pool, keep);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolDestroy(uint64_t handle)
{
    BEGIN_CALL;
    struct block *pool = live_pool(handle);
    REQUIRE(pool && pool != self.default_pool[pool->device]);
    pool->pool.destroyed = true;
    if (!pool->pool.used)
        block_free(pool);
    return CUDA_SUCCESS;
}
