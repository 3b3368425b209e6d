/* cuMemCreate memory, which lives until no reference, mapping or shareable descriptor is left. */
#include "driver.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR 1

/* Find a handle that has not been released. */
static struct block *referenced_handle(uint64_t handle)
{
    struct block *block = block_at(CREATED, handle);
    if (!block)
        block = block_at(IMPORTED_HANDLE, handle);
    if (!block || !block->references)
        return NULL;
    return block;
}

/* A shareable descriptor is a pipe's write end. The exporter keeps the read end, which hangs up once
 * every copy has closed, in whichever process. */
static bool still_exported(struct block *block)
{
    struct pollfd pipe_end = {.fd = block->shared.fd};
    return poll(&pipe_end, 1, 0) == 0;
}

static void free_if_unused(struct block *block)
{
    if (block->references || block->mappings)
        return;
    if (block->shared.open) {
        if (block->kind == CREATED) {
            if (still_exported(block))
                return;
            self.exported_handles--;
        }
        close(block->shared.fd);
    }
    block_free(block);
}

void collect_exported_handles(void)
{
    EACH_BLOCK(block, CREATED)
        free_if_unused(block);
}

SIGNED_EXPORT CUresult cuMemCreate(uint64_t *handle, size_t size, const struct properties *properties,
                                   uint64_t flags)
{
    BEGIN_CALL;
    REQUIRE(handle && !flags);
    struct block *block;
    TRY(block_located(CREATED, size, properties, &block));
    block->references = 1;
    return block_commit(block, size, handle);
}

EXPORT CUresult cuMemRelease(uint64_t handle)
{
    BEGIN_CALL;
    struct block *block = referenced_handle(handle);
    REQUIRE(block);
    block->references--;
    free_if_unused(block);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                                    uint64_t flags)
{
    BEGIN_CALL;
    REQUIRE(address && !flags);
    struct block *block;
    TRY(block_new(RESERVATION, size, 0, &block));
    return block_commit(block, 0, address);
}

EXPORT CUresult cuMemAddressFree(uint64_t address, size_t size)
{
    BEGIN_CALL;
    struct block *block = block_at(RESERVATION, address);
    REQUIRE(block && block->size == size && !block_overlapping(MAPPING, address, size));
    block_free(block);
    return CUDA_SUCCESS;
}

STUBBED(UNSIGNED, cuMemMap, uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    BEGIN_CALL;
    REQUIRE(size && !offset && !flags);
    struct block *memory = referenced_handle(handle);
    struct block *reservation = block_overlapping(RESERVATION, address, 1);
    REQUIRE(memory && reservation);
    REQUIRE(size <= reservation->address + reservation->size - address);
    REQUIRE(memory->kind == IMPORTED_HANDLE || size <= memory->size); /* an import's size is not known */
    struct block *mapping = block_place(MAPPING, address, size);
    REQUIRE(mapping);
    mapping->owner = memory;
    memory->mappings++;
    return CUDA_SUCCESS;
}

/* The range may span many mappings and the gaps between them, but may not split one. */
STUBBED(SIGNED, cuMemUnmap, uint64_t address, size_t size)
{
    BEGIN_CALL;
    REQUIRE(size && block_overlapping(MAPPING, address, size));
    struct block *first = block_overlapping(MAPPING, address, 1);
    struct block *last = block_overlapping(MAPPING, address + size - 1, 1);
    REQUIRE(!first || first->address == address);
    REQUIRE(!last || last->address + last->size == address + size);
    while (true) {
        struct block *mapping = block_overlapping(MAPPING, address, size);
        if (!mapping)
            break;
        struct block *memory = mapping->owner;
        block_free(mapping);
        memory->mappings--;
        free_if_unused(memory);
    }
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address)
{
    BEGIN_CALL;
    struct block *mapping = block_overlapping(MAPPING, address, 1);
    REQUIRE(handle && mapping);
    mapping->owner->references++;
    *handle = mapping->owner->address;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags)
{
    BEGIN_CALL;
    struct block *block = referenced_handle(handle);
    REQUIRE(fd && block && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    if (block->shared.open) { /* exported before, so open another write end of the same pipe */
        char path[PATH_BUFFER_BYTES];
        snprintf(path, sizeof path, "/proc/self/fd/%d", block->shared.fd);
        *fd = open(path, O_WRONLY | O_CLOEXEC);
        return *fd < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
    }
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return CUDA_ERROR_OPERATING_SYSTEM;
    block->shared.open = true;
    block->shared.fd = ends[0];
    self.exported_handles++;
    *fd = ends[1];
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemImportFromShareableHandle(uint64_t *handle, uintptr_t fd, int type)
{
    BEGIN_CALL;
    REQUIRE(handle && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    REQUIRE(copy >= 0);
    struct block *block;
    TRY(block_new(IMPORTED_HANDLE, HANDLE_SIZE, 0, &block));
    block->references = 1;
    block->shared.open = true;
    block->shared.fd = copy;
    return block_commit(block, 0, handle);
}
