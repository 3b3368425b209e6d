/* Graph memory: a node fixes an address, a launch takes the pages, and a trim returns the freed ones.
 * Any pointer serves as a graph, and as its own executable.
 */
#include "driver.h"

typedef struct {
    struct properties pool;
    char rest_of_pool[72];
    void *access;
    size_t access_count;
    size_t size;
    uint64_t address;
} CUDA_MEM_ALLOC_NODE_PARAMS;

EXPORT CUresult cuGraphAddMemAllocNode(uint64_t *node, void *graph, const void *dependencies, size_t count,
                                       CUDA_MEM_ALLOC_NODE_PARAMS *parameters)
{
    BEGIN_CALL;
    REQUIRE(node && parameters);
    struct block *block;
    TRY(block_located(GRAPH, parameters->size, &parameters->pool, &block));
    block->node.graph = graph;
    parameters->address = block->address;
    *node = block->address;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphAddMemFreeNode(uint64_t *node, void *graph, const void *dependencies, size_t count,
                                      uint64_t address)
{
    BEGIN_CALL;
    struct block *block = block_at(GRAPH, address);
    REQUIRE(node && block && !block->node.freed);
    block->node.freed = true;
    *node = address + 1; /* any handle but the allocating node's */
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphLaunch(void *graph, void *stream)
{
    BEGIN_CALL;
    EACH_BLOCK(block, GRAPH) {
        if (block->node.graph == graph)
            TRY(hold(block, block->size));
    }
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGraphMemTrim(int device)
{
    BEGIN_CALL;
    TRY(check_device(device));
    EACH_BLOCK(block, GRAPH) {
        if (block->device == device && block->node.freed)
            hold(block, 0);
    }
    return CUDA_SUCCESS;
}
