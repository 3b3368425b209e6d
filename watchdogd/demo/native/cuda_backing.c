/* The real pages behind a process's simulated host memory. */
#include "driver.h"
#include "module.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

/* Each byte of this empty file stands for one chunk of the machine's 1 GiB, and a lock on it is the right
 * to fill that chunk. The lock and the pages both hang on descriptors, so they end together however the
 * process ends. gpu.py creates the file; a process that cannot see it gets no pages. */
#define BUDGET_PATH "/dev/shm/gpu-watchdogd-sim.budget"
#define CHUNK_BYTES (1 << 20)
#define BUDGET_CHUNKS 1024

static struct backing_state {
    int pages_fd;   /* a memfd, or the guest's module */
    int budget_fd;
    int managed_fd; /* 0 until it is first needed */
    unsigned count;
    unsigned chunks[BUDGET_CHUNKS]; /* the first `count` are this process's, in the order it took them */
    bool owned[BUDGET_CHUNKS];
} backing;

/* A leak watch counts an open memfd as shared memory, unless it is mapped. These pages stand for the GPU's. */
static void map_untouched(int fd)
{
    size_t size = (size_t)BUDGET_CHUNKS * CHUNK_BYTES;
    void *start = mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, 0);
    if (start != MAP_FAILED)
        madvise(start, size, MADV_DONTFORK);
}

bool backing_open(void)
{
    backing = (struct backing_state){0};
    switch (self.sim.state->config.backing) {
    case BACKING_RAM:
        backing.budget_fd = open(BUDGET_PATH, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
        backing.pages_fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
        map_untouched(backing.pages_fd);
        break;
    case BACKING_MODULE:
        backing.pages_fd = open("/dev/" GPUSIM_NAME, O_RDWR | O_CLOEXEC);
        break;
    }
    return backing.pages_fd >= 0;
}

static void release_last_chunk(void)
{
    backing.count--;
    off_t chunk = backing.chunks[backing.count];
    fallocate(backing.pages_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, chunk * CHUNK_BYTES, CHUNK_BYTES);
    sim_lock_byte(backing.budget_fd, F_OFD_SETLK, F_UNLCK, chunk);
    backing.owned[chunk] = false;
}

/* Fill a chunk whose byte of the budget has just been locked. */
static bool fill_chunk(off_t chunk)
{
    backing.owned[chunk] = true;
    backing.chunks[backing.count] = chunk;
    backing.count++;
    if (fallocate(backing.pages_fd, 0, chunk * CHUNK_BYTES, CHUNK_BYTES) == 0)
        return true;
    release_last_chunk();
    return false;
}

/* Take chunks until the process has `wanted` of them, or until no more are to be had. */
static void take_chunks(uint64_t wanted)
{
    for (off_t chunk = 0; chunk < BUDGET_CHUNKS && backing.count < wanted; chunk++) {
        if (backing.owned[chunk])
            continue;
        if (sim_lock_byte(backing.budget_fd, F_OFD_SETLK, F_WRLCK, chunk)) {
            if (!fill_chunk(chunk))
                return;
            continue;
        }
        /* Skip the other owner's whole run, so that a spent budget costs a few calls and not a thousand. */
        struct flock other = {.l_type = F_WRLCK, .l_start = chunk, .l_len = 1};
        if (fcntl(backing.budget_fd, F_OFD_GETLK, &other) != 0)
            return;
        if (other.l_len == 0) /* locked to the end of the file */
            return;
        chunk = other.l_start + other.l_len - 1;
    }
}

bool backing_resize(uint64_t bytes)
{
    uint64_t wanted_chunks = bytes / CHUNK_BYTES;
    switch (self.sim.state->config.backing) {
    case BACKING_RAM:
        take_chunks(wanted_chunks);
        while (backing.count > wanted_chunks)
            release_last_chunk();
        return true; /* past the budget, calls succeed without pages */
    case BACKING_MODULE:
        return ioctl(backing.pages_fd, GPUSIM_RESIZE, bytes) == 0;
    default:
        return true;
    }
}

bool backing_fill(struct block *block, uint64_t offset, uint64_t size, uint64_t bytes_per_s)
{
    if (!backing.managed_fd)
        backing.managed_fd = open("/dev/" GPUSIM_MANAGED_NAME, O_RDWR | O_CLOEXEC);
    if (!block->range.mapping)
        block->range.mapping = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_SHARED, backing.managed_fd, 0);
    if (block->range.mapping == MAP_FAILED)
        return false;
    struct gpusim_fill fill = {
        .address = (uintptr_t)block->range.mapping + offset,
        .bytes = size,
        .bytes_per_s = bytes_per_s,
    };
    return ioctl(backing.managed_fd, GPUSIM_FILL, &fill) == 0;
}
