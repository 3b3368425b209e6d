/* Stream-ordered allocation. A pool keeps what is freed until it is trimmed or synchronised. */
#include "driver.h"

#define CU_MEMPOOL_ATTR_RELEASE_THRESHOLD 4

static struct block *open_pool(uint64_t handle)
{
    struct block *pool = block_at(POOL, handle);
    return pool && !pool->pool.destroyed ? pool : NULL;
}

static CUresult default_pool(int device, struct block **pool)
{
    TRY(check_device(device));
    if (!self.default_pool[device])
        TRY(block_new(POOL, 1, device, &self.default_pool[device]));
    *pool = self.default_pool[device];
    return CUDA_SUCCESS;
}

static void trim(struct block *pool, uint64_t keep)
{
    hold(pool, pool->pool.used + less_u64(min_u64(keep, pool->held), pool->pool.used));
}

static CUresult take(uint64_t *address, size_t size, struct block *pool)
{
    REQUIRE(address && pool);
    struct block *block;
    if (pool->managed) {
        TRY(block_new(MANAGED, size, pool->device, &block));
        block->on_host = true;
        return block_commit(block, 0, address);
    }
    TRY(block_new(ASYNC, size, pool->device, &block));
    if (pool->pool.used + size > pool->held && hold(pool, pool->pool.used + size)) {
        block_free(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    pool->pool.used += size;
    block->owner = pool;
    *address = block->address;
    return CUDA_SUCCESS;
}

static CUresult take_default(uint64_t *address, size_t size)
{
    struct block *context, *pool;
    TRY(current_context(&context));
    TRY(default_pool(context->device, &pool));
    return take(address, size, pool);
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
    return take_default(address, size);
}

STUBBED(UNSIGNED, cuMemAllocAsync_ptsz, uint64_t *address, size_t size, void *stream)
{
    BEGIN_CALL;
    return take_default(address, size);
}

STUBBED(UNSIGNED, cuMemAllocFromPoolAsync, uint64_t *address, size_t size, uint64_t pool, void *stream)
{
    BEGIN_CALL;
    return take(address, size, open_pool(pool));
}

SIGNED_EXPORT CUresult cuMemAllocFromPoolAsync_ptsz(uint64_t *address, size_t size, uint64_t pool,
                                                    void *stream)
{
    BEGIN_CALL;
    return take(address, size, open_pool(pool));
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

struct location {
    int type, id;
};

static CUresult located_pool(uint64_t *handle, const struct location *location, int type)
{
    REQUIRE(handle && location);
    struct block *pool, **known;
    TRY(block_located(POOL, 1, &(struct properties){type, 0, location->type, location->id}, &pool));
    known = pool->managed ? &self.default_managed_pool
            : pool->on_host ? &self.default_host_pool
                            : &self.default_pool[pool->device];
    if (*known)
        block_free(pool);
    *known = *known ?: pool;
    *handle = (*known)->address;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetDefaultMemPool(uint64_t *handle, const struct location *location, int type)
{
    BEGIN_CALL;
    return located_pool(handle, location, type);
}
SIGNED_EXPORT CUresult cuMemGetMemPool(uint64_t *handle, const struct location *location, int type)
{
    BEGIN_CALL;
    return located_pool(handle, location, type);
}

EXPORT CUresult cuMemPoolCreate(uint64_t *handle, const struct properties *properties)
{
    BEGIN_CALL;
    REQUIRE(handle);
    struct block *pool;
    TRY(block_located(POOL, 1, properties, &pool));
    return block_commit(pool, 0, handle);
}

EXPORT CUresult cuMemPoolSetAttribute(uint64_t handle, int attribute, const uint64_t *value)
{
    BEGIN_CALL;
    struct block *pool = open_pool(handle);
    REQUIRE(pool && value && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    pool->pool.threshold = *value;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolTrimTo(uint64_t handle, size_t keep)
{
    BEGIN_CALL;
    struct block *pool = open_pool(handle);
    REQUIRE(pool);
    trim(pool, keep);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolDestroy(uint64_t handle)
{
    BEGIN_CALL;
    struct block *pool = open_pool(handle);
    REQUIRE(pool && pool != self.default_pool[pool->device]);
    pool->pool.destroyed = true;
    if (!pool->pool.used)
        block_free(pool);
    return CUDA_SUCCESS;
}
