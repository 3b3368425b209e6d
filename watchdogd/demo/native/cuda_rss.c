/* Makes the kernel count simulated memory in a process's RSS, as some drivers do, with almost no RAM behind it:
 * one small file is mapped over and over. */
#include "driver.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FILE_BYTES (16ULL << 20)
#define SPAN_BYTES (256ULL << 30) /* the addresses reserved for a mirror, and so the most that it can show */
/* Anonymous pages cannot be mapped twice, so these are real. */
#define MAX_ANONYMOUS_BYTES (256ULL << 20)
#define RESERVE_ONLY (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* A file on a disk counts in RssFile, and a memfd in RssShmem. The names are those that smaps would show. */
static int open_file(enum mirrored what)
{
    if (what == MIRROR_MANAGED)
        return openat(self.sim.folder_fd, "dev/nvidia-uvm", O_RDWR | O_CLOEXEC);
    if (what == MIRROR_PINNED)
        return memfd_create("/dev/zero", MFD_CLOEXEC);
    return memfd_create("/dev/nvidiactl", MFD_CLOEXEC);
}

static void open_mirror(struct mirror *mirror, enum mirrored what)
{
    mirror->fd = open_file(what);
    mirror->start = mmap(NULL, SPAN_BYTES, PROT_NONE, RESERVE_ONLY, -1, 0);
    if (mirror->start == MAP_FAILED || ftruncate(mirror->fd, FILE_BYTES) != 0)
        abort();
}

static void shrink(struct mirror *mirror, uint64_t wanted)
{
    mmap(mirror->start + wanted, mirror->mapped - wanted, PROT_NONE, RESERVE_ONLY | MAP_FIXED, -1, 0);
    mirror->mapped = wanted;
}

static void grow(struct mirror *mirror, uint64_t wanted, bool anonymous)
{
    /* Populating a private, writable mapping copies each page, which makes it anonymous. */
    int protection = anonymous ? PROT_READ | PROT_WRITE : PROT_READ;
    int sharing = anonymous ? MAP_PRIVATE : MAP_SHARED;
    while (mirror->mapped < wanted) {
        uint64_t offset = mirror->mapped % FILE_BYTES;
        uint64_t size = min_u64(wanted - mirror->mapped, FILE_BYTES - offset);
        mmap(mirror->start + mirror->mapped, size, protection, sharing | MAP_FIXED | MAP_POPULATE, mirror->fd, offset);
        mirror->mapped += size;
    }
}

void mirror_in_rss(enum mirrored what, int64_t change)
{
    struct mirror *mirror = &self.mirrors[what];
    if (!mirror->start)
        open_mirror(mirror, what);
    mirror->bytes += change;

    bool anonymous = what == MIRROR_DEVICE && self.sim.state->config.accounting == IN_RSS_ANON;
    uint64_t limit = anonymous ? MAX_ANONYMOUS_BYTES : SPAN_BYTES;
    uint64_t wanted = round_down(min_u64(mirror->bytes, limit), getpagesize());
    if (wanted < mirror->mapped)
        shrink(mirror, wanted);
    else
        grow(mirror, wanted, anonymous);
}
