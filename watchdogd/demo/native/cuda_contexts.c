/* Contexts, each thread's stack of them, and what dies with them. */
#include "driver.h"

#define STACK_DEPTH 32 /* a push beyond this fails */

/* Handles, not pointers, because another thread may destroy a context that is current here. */
static _Thread_local uint64_t stack[STACK_DEPTH];
static _Thread_local unsigned depth;

void forget_contexts(void) { depth = 0; }

/* NVML lists a process on each device where it has an active context, even an empty one. */
static CUresult set_active(struct block *context, bool active)
{
    if (context->active == active)
        return CUDA_SUCCESS;
    struct slot *slot = &self.sim.state->slots[self.sim.own_slot];
    unsigned physical_device = self.devices[context->device];
    if (active) {
        TRY(hold(context, self.sim.state->config.context_overhead));
        slot->contexts[physical_device]++;
    } else {
        TRY(hold(context, 0));
        slot->contexts[physical_device]--;
    }
    context->active = active;
    return CUDA_SUCCESS;
}

static CUresult primary_context(int device, struct block **context)
{
    TRY(check_device(device));
    if (!self.primary[device])
        TRY(block_new(CONTEXT, HANDLE_SIZE, device, &self.primary[device]));
    *context = self.primary[device];
    return CUDA_SUCCESS;
}

CUresult current_context(struct block **context)
{
    if (depth) {
        *context = block_at(CONTEXT, stack[depth - 1]);
        if (!*context)
            return CUDA_ERROR_INVALID_CONTEXT;
    } else {
        TRY(primary_context(0, context));
    }
    return set_active(*context, true);
}

/* Free a context's memory and make it inactive. cuMemCreate and async memory outlive their context. */
static void reset(struct block *context)
{
    static const enum kind owned_kinds[] = {DEVICE, PINNED, MANAGED, ARRAY, IMPORTED, REGISTRATION};
    for (size_t i = 0; i < LENGTH(owned_kinds); i++) {
        EACH_BLOCK(block, owned_kinds[i]) {
            if (block->owner == context)
                block_free(block);
        }
    }
    set_active(context, false);
}

static CUresult push(uint64_t handle)
{
    if (!block_at(CONTEXT, handle))
        return CUDA_ERROR_INVALID_CONTEXT;
    REQUIRE(depth < STACK_DEPTH);
    stack[depth] = handle;
    depth++;
    return CUDA_SUCCESS;
}

static CUresult destroy(uint64_t handle)
{
    REQUIRE(handle);
    struct block *context = block_at(CONTEXT, handle);
    if (!context || context == self.primary[context->device])
        return CUDA_ERROR_INVALID_CONTEXT;
    reset(context);
    block_free(context);
    if (depth && stack[depth - 1] == handle)
        depth--;
    return CUDA_SUCCESS;
}

static CUresult reset_primary(int device)
{
    struct block *context;
    TRY(primary_context(device, &context));
    reset(context);
    return CUDA_SUCCESS;
}

static CUresult release_primary(int device)
{
    struct block *context;
    TRY(primary_context(device, &context));
    if (!context->references)
        return CUDA_ERROR_INVALID_CONTEXT;
    context->references--;
    if (!context->references)
        reset(context);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxCreate_v2(uint64_t *handle, unsigned flags, int device)
{
    BEGIN_CALL;
    REQUIRE(handle && depth < STACK_DEPTH);
    TRY(check_device(device));
    struct block *context;
    TRY(block_new(CONTEXT, HANDLE_SIZE, device, &context));
    TRY(block_commit(context, self.sim.state->config.context_overhead, handle));
    TRY(set_active(context, true));
    return push(*handle);
}

EXPORT CUresult cuCtxSetCurrent(uint64_t handle)
{
    BEGIN_CALL;
    if (handle && !block_at(CONTEXT, handle))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth)
        depth--;
    if (!handle)
        return CUDA_SUCCESS;
    return push(handle);
}

EXPORT CUresult cuCtxGetCurrent(uint64_t *handle)
{
    BEGIN_CALL;
    REQUIRE(handle);
    *handle = depth ? stack[depth - 1] : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent_v2(uint64_t *handle)
{
    BEGIN_CALL;
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (handle)
        *handle = stack[depth];
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(uint64_t *handle, int device)
{
    BEGIN_CALL;
    REQUIRE(handle);
    struct block *context;
    TRY(primary_context(device, &context));
    TRY(set_active(context, true));
    context->references++;
    *handle = context->address;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent_v2(uint64_t handle)
{
    BEGIN_CALL;
    return push(handle);
}

EXPORT CUresult cuCtxDestroy(uint64_t handle)
{
    BEGIN_CALL;
    return destroy(handle);
}

SIGNED_EXPORT CUresult cuCtxDestroy_v2(uint64_t handle)
{
    BEGIN_CALL;
    return destroy(handle);
}

EXPORT CUresult cuDevicePrimaryCtxReset(int device)
{
    BEGIN_CALL;
    return reset_primary(device);
}

SIGNED_EXPORT CUresult cuDevicePrimaryCtxReset_v2(int device)
{
    BEGIN_CALL;
    return reset_primary(device);
}

EXPORT CUresult cuDevicePrimaryCtxRelease(int device)
{
    BEGIN_CALL;
    return release_primary(device);
}

SIGNED_EXPORT CUresult cuDevicePrimaryCtxRelease_v2(int device)
{
    BEGIN_CALL;
    return release_primary(device);
}
