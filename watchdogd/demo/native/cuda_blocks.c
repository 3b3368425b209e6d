/* Addresses and handles, and the trees that find a block from any address inside it. */
#include "driver.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

#define FIRST_ADDRESS (1ULL << 40)
#define LARGEST_BYTES (1ULL << 46) /* 64 TiB, which keeps the addresses from overflowing */
#define SMALLEST_ORDER 9           /* so every address is a multiple of 512 */
/* CUmemLocationType */
#define LOCATION_DEVICE 1
#define LOCATION_HOST 2
#define LOCATION_HOST_NUMA_CURRENT 4
#define LOCATION_LOCALITY_DOMAIN 6
/* CUmemAllocationType */
#define ALLOCATION_MANAGED 2

/* A stack of freed addresses. The latest is reused first, which is the hardest case for the daemon's ledger. */
struct free_address {
    uint64_t address;
    struct free_address *next;
};

static void *calloc_or_abort(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

/* Order blocks by address. Two that overlap are equal, so a search finds a block from any address inside it. */
static int compare(const void *left, const void *right)
{
    const struct block *a = left;
    const struct block *b = right;
    if (a->address < b->address) {
        bool a_reaches_b = b->address - a->address < a->size;
        return a_reaches_b ? 0 : -1;
    }
    bool b_reaches_a = a->address - b->address < b->size;
    return b_reaches_a ? 0 : 1;
}

static void **tree_of(enum kind kind)
{
    if (kind == MAPPING)
        return &self.mapped_addresses;
    if (kind == REGISTRATION)
        return &self.registered_addresses;
    return &self.own_addresses;
}

/* Return the order of the smallest span that holds this size. */
static unsigned order_of(uint64_t size)
{
    if (size <= 1 << SMALLEST_ORDER)
        return SMALLEST_ORDER;
    return ORDERS - __builtin_clzll(size - 1);
}

static uint64_t take_address(uint64_t size)
{
    unsigned order = order_of(size);
    struct free_address *reused = self.free_addresses[order];
    if (reused) {
        uint64_t address = reused->address;
        self.free_addresses[order] = reused->next;
        free(reused);
        return address;
    }
    uint64_t span = 1ULL << order;
    uint64_t offset = round_up(self.next_offset, span);
    self.next_offset = offset + span;
    return FIRST_ADDRESS + offset;
}

static void return_address(uint64_t address, uint64_t size)
{
    unsigned order = order_of(size);
    struct free_address *freed = calloc_or_abort(sizeof *freed);
    freed->address = address;
    freed->next = self.free_addresses[order];
    self.free_addresses[order] = freed;
}

struct block *block_place(enum kind kind, uint64_t address, uint64_t size)
{
    struct block *block = calloc_or_abort(sizeof *block);
    *block = (struct block){.address = address, .size = size, .kind = kind};
    struct block **node = tsearch(block, tree_of(kind), compare);
    if (!node)
        abort();
    if (*node != block) {
        free(block);
        return NULL;
    }
    LIST_INSERT_HEAD(&self.blocks[kind], block, link);
    self.live[kind] += size;
    return block;
}

CUresult block_new(enum kind kind, uint64_t size, unsigned device, struct block **block)
{
    REQUIRE(size);
    if (size > LARGEST_BYTES)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *block = block_place(kind, take_address(size), size);
    (*block)->device = device;
    return CUDA_SUCCESS;
}

CUresult block_located(enum kind kind, uint64_t size, const struct properties *properties,
                       struct block **block)
{
    REQUIRE(properties);
    int location = properties->location_type;
    bool on_host = location >= LOCATION_HOST && location <= LOCATION_HOST_NUMA_CURRENT;
    REQUIRE(on_host || location == LOCATION_DEVICE || location == LOCATION_LOCALITY_DOMAIN);
    int device = on_host ? 0 : properties->location_id;
    TRY(check_device(device));
    TRY(block_new(kind, size, device, block));
    (*block)->on_host = on_host;
    (*block)->managed = properties->type == ALLOCATION_MANAGED;
    return CUDA_SUCCESS;
}

struct block *block_overlapping(enum kind kind, uint64_t address, uint64_t size)
{
    struct block key = {.address = address, .size = size};
    struct block **node = tfind(&key, tree_of(kind), compare);
    if (!node || (*node)->kind != kind)
        return NULL;
    return *node;
}

struct block *block_at(enum kind kind, uint64_t address)
{
    struct block *block = block_overlapping(kind, address, 1);
    if (!block || block->address != address)
        return NULL;
    return block;
}

CUresult block_commit(struct block *block, uint64_t bytes, uint64_t *address)
{
    CUresult result = hold(block, bytes);
    if (result)
        block_free(block);
    else
        *address = block->address;
    return result;
}

void block_free(struct block *block)
{
    hold(block, 0);
    self.live[block->kind] -= block->size;
    LIST_REMOVE(block, link);
    tdelete(block, tree_of(block->kind), compare);
    if (tree_of(block->kind) == &self.own_addresses)
        return_address(block->address, block->size);
    if (block->kind == MANAGED) {
        free(block->range.touched);
        if (block->range.mapping)
            munmap(block->range.mapping, block->size);
    }
    free(block);
}
