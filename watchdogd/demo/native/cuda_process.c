/* A process's link to the simulated driver: start-up, forks, and the charging of bytes. */
#include "driver.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct process self;
unsigned driver_state; /* never SHUT_DOWN: it is here for the stubs to check, as NVIDIA's do */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool started;
static CUresult start_result;
static _Thread_local CUresult next_failure;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Start a forked child with no state. The inherited descriptors stay open, which is how a child pins its
 * parent's memory. */
static void reset_in_child(void)
{
    self = (struct process){0};
    started = false;
    forget_contexts();
    unlock();
}

/* Not pthread_atfork(): zig links no finaliser, so its handlers would outlive a dlclose() and crash the next fork. */
int __register_atfork(void (*prepare)(void), void (*in_parent)(void), void (*in_child)(void), void *owner);
void __cxa_finalize(void *owner);

__attribute__((constructor)) static void register_fork_handlers(void)
{
    __register_atfork(lock, unlock, reset_in_child, &mutex);
}

__attribute__((destructor)) static void unregister_fork_handlers(void)
{
    __cxa_finalize(&mutex);
}

static bool equals(const char *name, size_t length, const char *text)
{
    return length == strlen(text) && strncmp(name, text, length) == 0;
}

/* Find the physical device that has this index or UUID. Return -1 if there is none. */
static int find_device(const char *name, size_t length)
{
    for (unsigned device = 0; device < self.sim.state->config.devices; device++) {
        char index[UUID_BUFFER_BYTES];
        char uuid[UUID_BUFFER_BYTES];
        snprintf(index, sizeof index, "%u", device);
        snprintf(uuid, sizeof uuid, UUID_FORMAT, device);
        if (equals(name, length, index) || equals(name, length, uuid))
            return device;
    }
    return -1;
}

static void add_device(unsigned physical_device)
{
    self.devices[self.device_count] = physical_device;
    self.device_count++;
}

/* Apply CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at the first name that matches nothing. */
static void select_devices(void)
{
    unsigned present = self.sim.state->config.devices;
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    if (!names) {
        for (unsigned device = 0; device < present; device++)
            add_device(device);
        return;
    }
    while (self.device_count < present) {
        size_t length = strcspn(names, ",");
        int device = find_device(names, length);
        if (device < 0)
            return;
        add_device(device);
        names += length;
        if (*names == ',')
            names++;
    }
}

static CUresult start(void)
{
    if (!sim_open(&self.sim, getenv(SIM_DIR_VARIABLE)))
        return CUDA_ERROR_NO_DEVICE;
    select_devices();
    if (!self.device_count)
        return CUDA_ERROR_NO_DEVICE;
    /* The device files stay open, as they do under the real driver. */
    for (unsigned i = 0; i < self.device_count; i++) {
        char path[PATH_BUFFER_BYTES];
        snprintf(path, sizeof path, "dev/nvidia%u", self.devices[i]);
        if (openat(self.sim.folder_fd, path, O_RDWR | O_CLOEXEC) < 0)
            return CUDA_ERROR_OPERATING_SYSTEM;
    }
    if (!sim_claim_slot(&self.sim) || !backing_open())
        return CUDA_ERROR_OPERATING_SYSTEM;
    return CUDA_SUCCESS;
}

/* Take the lock, start the driver on the first call, and return the error that this call must fail with, if any. */
CUresult enter(void)
{
    lock();
    if (!started) {
        started = true;
        start_result = start();
    }
    if (self.exported_handles)
        collect_exported_handles();
    CUresult failure = next_failure;
    next_failure = CUDA_SUCCESS;
    return failure ? failure : start_result;
}

void leave(CUresult *entered) { unlock(); }

static bool device_overfull(unsigned device)
{
    return sim_device_used(&self.sim, device) > self.sim.state->config.device_total;
}

/* Charge a discrete GPU's own memory. */
static CUresult charge_device(const struct block *block, int64_t change)
{
    struct slot *slot = &self.sim.state->slots[self.sim.own_slot];
    unsigned device = self.devices[block->device];
    slot->listed_bytes[device] += change;
    if (change < 0 || !device_overfull(device))
        return CUDA_SUCCESS;
    sim_settle(&self.sim); /* dead processes may still be counted */
    if (!device_overfull(device))
        return CUDA_SUCCESS;
    slot->listed_bytes[device] -= change;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* Charge the host's memory, and show the change wherever the simulated driver would: in NVML, RSS or neither. */
static CUresult charge_host(const struct block *block, int64_t change)
{
    const struct config *config = &self.sim.state->config;
    struct slot *slot = &self.sim.state->slots[self.sim.own_slot];
    if (!backing_resize(self.host_bytes + change))
        return CUDA_ERROR_OUT_OF_MEMORY;
    self.host_bytes += change;
    slot->host_bytes = self.host_bytes;

    if (block->kind == MANAGED) {
        if (config->managed_mapped)
            mirror_in_rss(MIRROR_MANAGED, change);
    } else if (block->on_host && config->pinned_shared) {
        slot->shared_bytes += change;
        mirror_in_rss(MIRROR_PINNED, change);
    } else if (!config->discrete) {
        slot->listed_bytes[self.devices[block->device]] += change;
        if (config->accounting != IN_NO_RSS)
            mirror_in_rss(MIRROR_DEVICE, change);
    }
    sim_publish_meminfo(&self.sim);
    return CUDA_SUCCESS;
}

CUresult hold(struct block *block, uint64_t bytes)
{
    int64_t change = bytes - block->held;
    if (!change)
        return CUDA_SUCCESS;
    if (self.sim.state->config.discrete && !block->on_host)
        TRY(charge_device(block, change));
    else
        TRY(charge_host(block, change));
    block->held = bytes;
    return CUDA_SUCCESS;
}

CUresult check_device(int device)
{
    if (device < 0 || device >= self.device_count)
        return CUDA_ERROR_INVALID_DEVICE;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuInit(unsigned flags)
{
    BEGIN_CALL;
    REQUIRE(!flags);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int *count)
{
    BEGIN_CALL;
    REQUIRE(count);
    *count = self.device_count;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(int *device, int ordinal)
{
    BEGIN_CALL;
    REQUIRE(device);
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

/* On GB10 the driver answers with MemFree and MemTotal. */
static CUresult host_memory(size_t *free_bytes, size_t *total)
{
    const char *path = self.sim.state->config.host_total ? "proc/meminfo" : "/proc/meminfo";
    int fd = openat(self.sim.folder_fd, path, O_RDONLY | O_CLOEXEC);
    FILE *file = fdopen(fd, "r");
    if (!file)
        return CUDA_ERROR_OPERATING_SYSTEM;
    size_t total_kib;
    size_t free_kib;
    int found = fscanf(file, "MemTotal: %zu kB MemFree: %zu", &total_kib, &free_kib);
    fclose(file);
    if (found != 2)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *total = total_kib * 1024;
    *free_bytes = free_kib * 1024;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total)
{
    BEGIN_CALL;
    size_t unwanted; /* a caller may ask for only one of the two */
    if (!free_bytes)
        free_bytes = &unwanted;
    if (!total)
        total = &unwanted;
    struct block *context;
    TRY(current_context(&context));
    sim_settle(&self.sim);
    const struct config *config = &self.sim.state->config;
    if (!config->discrete)
        return host_memory(free_bytes, total);
    uint64_t used = sim_device_used(&self.sim, self.devices[context->device]);
    *total = config->device_total;
    *free_bytes = saturating_sub(config->device_total, used);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t *total, int device)
{
    BEGIN_CALL;
    REQUIRE(total);
    TRY(check_device(device));
    size_t free_bytes;
    if (!self.sim.state->config.discrete)
        return host_memory(&free_bytes, total);
    *total = self.sim.state->config.device_total;
    return CUDA_SUCCESS;
}

/* Make this thread's next call fail with the code, having done nothing. */
EXPORT void simFailNext(CUresult code) { next_failure = code; }

/* Return the bytes that this process's live allocations of one kind asked for. */
EXPORT uint64_t simLiveBytes(unsigned kind)
{
    lock();
    if (self.exported_handles)
        collect_exported_handles();
    uint64_t bytes = kind <= ARRAY ? self.live[kind] : 0;
    unlock();
    return bytes;
}

#ifdef __x86_64__
/* The gate borrows a `jmp *%rax` from libcuda's code.
 * NVIDIA's library has it from the C runtime, which ours is linked without. */
__asm__(".text\n.skip 32, 0xcc\n.rept 8\njmp *%rax\n.endr");
#endif
