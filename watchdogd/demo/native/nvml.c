/* The stand-in NVML: as much of it as pynvml needs to list devices and their processes.
 *
 * Tests steer it through files in the simulation's folder:
 *   hang          While this exists, every call blocks.
 *   mig/          Splits each GPU into two MIG devices. A process is on the first, unless mig/PID exists.
 *   graphics/PID  Lists that process as a graphics process too.
 *   inits         If this exists, each initialisation adds a byte to it.
 */
#include "common.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum {
    NVML_SUCCESS = 0,
    NVML_ERROR_UNINITIALIZED = 1,
    NVML_ERROR_INVALID_ARGUMENT = 2,
    NVML_ERROR_NOT_SUPPORTED = 3,
    NVML_ERROR_NOT_FOUND = 6,
    NVML_ERROR_INSUFFICIENT_SIZE = 7,
    NVML_ERROR_DRIVER_NOT_LOADED = 9,
    NVML_ERROR_TIMEOUT = 10,
} nvmlReturn_t;

/* A handle's low byte is the GPU's index plus one, so that no handle is NULL. The rest is its `part`:
 * WHOLE_GPU, or a MIG device's index plus one. */
#define PART_SHIFT 8
#define GPU_MASK 0xff
#define WHOLE_GPU 0
typedef uintptr_t nvmlDevice_t;

typedef struct {
    uint64_t total, free, used;
} nvmlMemory_t;

typedef struct {
    unsigned version;
    uint64_t total, reserved, free, used;
} nvmlMemory_v2_t;

typedef struct {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance, compute_instance;
} nvmlProcessInfo_t;

typedef struct {
    char legacy_id[16];
    unsigned domain, bus, device, id, subsystem;
    char bus_id[32];
} nvmlPciInfo_t;

#define HANG_POLL_US 10000
#define NO_INSTANCE 0xffffffff
#define MIG_DEVICES 2
#define MAX_MIG_DEVICES 7 /* as on a real GPU, there are more places than MIG devices */
#define NVIDIA_PCI_VENDOR 0x10de
#define MIG_UUID_FORMAT "MIG-51a00000-0000-5000-8000-%06x%06x"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct sim sim;
static char *opened_folder;
static unsigned users; /* initialisations that have not been shut down */

static bool exists(const char *name) { return faccessat(sim.folder_fd, name, F_OK, 0) == 0; }

static void hang_while_asked(void)
{
    while (exists("hang"))
        usleep(HANG_POLL_US);
}

static nvmlReturn_t enter(void)
{
    pthread_mutex_lock(&mutex);
    if (!users)
        return NVML_ERROR_UNINITIALIZED;
    hang_while_asked();
    return NVML_SUCCESS;
}

static void leave(nvmlReturn_t *entered) { pthread_mutex_unlock(&mutex); }

#define REQUIRE(condition)                      \
    do {                                        \
        if (!(condition))                       \
            return NVML_ERROR_INVALID_ARGUMENT; \
    } while (0)
/* The first line of an export. It holds the lock until the export returns. */
#define BEGIN_CALL                                                  \
    __attribute__((cleanup(leave))) nvmlReturn_t entered = enter(); \
    if (entered)                                                    \
    return entered
/* The same for an export that takes a handle. It checks the handle, and declares `device` and `part`. */
#define BEGIN_DEVICE_CALL(handle)                         \
    BEGIN_CALL;                                           \
    unsigned device = (handle & GPU_MASK) - 1;            \
    unsigned part = handle >> PART_SHIFT;                  \
    REQUIRE(device < sim.state->config.devices && part <= MIG_DEVICES)

static bool has_mig(void) { return exists("mig"); }

static bool is_named_in(const char *folder, pid_t pid)
{
    char path[PATH_BUFFER_BYTES];
    snprintf(path, sizeof path, "%s/%d", folder, pid);
    return exists(path);
}

/* Return the MIG device that a process is on. */
static unsigned part_of(pid_t pid) { return is_named_in("mig", pid) ? 2 : 1; }

static void count_initialisation(void)
{
    int fd = openat(sim.folder_fd, "inits", O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0)
        return;
    dprintf(fd, ".");
    close(fd);
}

/* The state file stays open after a shutdown: closing it would drop the lock by which a libcuda in
 * this same process is known. */
static bool connect_driver(void)
{
    const char *folder = getenv(SIM_DIR_VARIABLE);
    if (folder && opened_folder && !strcmp(folder, opened_folder))
        return sim_open_control(&sim);
    free(opened_folder);
    opened_folder = NULL;
    if (sim_open(&sim, folder))
        opened_folder = strdup(folder);
    return opened_folder != NULL;
}

static nvmlReturn_t initialize(void)
{
    __attribute__((cleanup(leave))) nvmlReturn_t entered = enter();
    if (entered == NVML_ERROR_UNINITIALIZED && !connect_driver())
        return NVML_ERROR_DRIVER_NOT_LOADED;
    hang_while_asked();
    count_initialisation();
    users++;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return initialize(); }
EXPORT nvmlReturn_t nvmlInit_v2(void) { return initialize(); }

EXPORT nvmlReturn_t nvmlShutdown(void)
{
    BEGIN_CALL;
    users--;
    if (!users)
        close(sim.control_fd);
    return NVML_SUCCESS;
}

EXPORT const char *nvmlErrorString(nvmlReturn_t code) { return code ? "Simulated NVML error" : "Success"; }

static nvmlReturn_t copy_text(char *buffer, unsigned size, const char *text)
{
    REQUIRE(buffer);
    int length = snprintf(buffer, size, "%s", text);
    return length < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

EXPORT nvmlReturn_t nvmlSystemGetDriverVersion(char *buffer, unsigned size)
{
    BEGIN_CALL;
    return copy_text(buffer, size, "580.0.0");
}

EXPORT nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    BEGIN_CALL;
    REQUIRE(count);
    *count = sim.state->config.devices;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle)
{
    BEGIN_CALL;
    REQUIRE(handle && index < sim.state->config.devices);
    *handle = index + 1;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *handle)
{
    BEGIN_CALL;
    REQUIRE(wanted && handle);
    for (unsigned device = 0; device < sim.state->config.devices; device++) {
        char uuid[UUID_BUFFER_BYTES];
        snprintf(uuid, sizeof uuid, UUID_FORMAT, device);
        if (!strcmp(uuid, wanted)) {
            *handle = device + 1;
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

EXPORT nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *buffer, unsigned size)
{
    BEGIN_DEVICE_CALL(handle);
    char uuid[UUID_BUFFER_BYTES];
    if (part != WHOLE_GPU)
        snprintf(uuid, sizeof uuid, MIG_UUID_FORMAT, device, part);
    else
        snprintf(uuid, sizeof uuid, UUID_FORMAT, device);
    return copy_text(buffer, size, uuid);
}

EXPORT nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *buffer, unsigned size)
{
    BEGIN_DEVICE_CALL(handle);
    const char *name = sim.state->config.discrete ? "NVIDIA Simulated Discrete GPU" : "NVIDIA GB10";
    return copy_text(buffer, size, name);
}

static nvmlReturn_t device_number(nvmlDevice_t handle, unsigned *number)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(number);
    *number = device;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned *index)
{
    return device_number(handle, index);
}

EXPORT nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t handle, unsigned *minor)
{
    return device_number(handle, minor);
}

EXPORT nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t handle, nvmlPciInfo_t *pci)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(pci);
    *pci = (nvmlPciInfo_t){.bus = device + 1, .id = NVIDIA_PCI_VENDOR};
    snprintf(pci->legacy_id, sizeof pci->legacy_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(current && pending);
    *current = true;
    *pending = true;
    return has_mig() ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

EXPORT nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(count);
    *count = has_mig() ? MAX_MIG_DEVICES : 0;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned index, nvmlDevice_t *mig)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(mig && part == WHOLE_GPU);
    *mig = handle | ((index + 1) << PART_SHIFT);
    if (!has_mig() || index >= MIG_DEVICES)
        return NVML_ERROR_NOT_FOUND;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned *id)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(id && part != WHOLE_GPU);
    *id = part;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned *id)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(id && part != WHOLE_GPU);
    *id = 0;
    return NVML_SUCCESS;
}

static uint64_t part_used(unsigned device, unsigned part)
{
    uint64_t used = 0;
    for (int index = 0; index < sim.state->slots_touched; index++) {
        pid_t pid = sim_slot_pid(&sim, index);
        if (part_of(pid) == part)
            used += sim.state->slots[index].listed_bytes[device];
    }
    return used;
}

static nvmlReturn_t device_memory(nvmlDevice_t handle, uint64_t *total, uint64_t *free_bytes, uint64_t *used)
{
    BEGIN_DEVICE_CALL(handle);
    if (!sim.state->config.discrete)
        return NVML_ERROR_NOT_SUPPORTED;
    sim_settle(&sim);
    if (part == WHOLE_GPU) {
        *total = sim.state->config.device_total;
        *used = min_u64(*total, sim_device_used(&sim, device));
    } else {
        *total = sim.state->config.device_total / MIG_DEVICES;
        *used = min_u64(*total, part_used(device, part));
    }
    *free_bytes = *total - *used;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory)
{
    REQUIRE(memory);
    return device_memory(handle, &memory->total, &memory->free, &memory->used);
}

EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory)
{
    REQUIRE(memory);
    memory->reserved = 0;
    return device_memory(handle, &memory->total, &memory->free, &memory->used);
}

static nvmlProcessInfo_t describe_process(pid_t pid, uint64_t bytes, unsigned part)
{
    if (part == WHOLE_GPU)
        return (nvmlProcessInfo_t){pid, bytes, .gpu_instance = NO_INSTANCE, .compute_instance = NO_INSTANCE};
    return (nvmlProcessInfo_t){pid, bytes, .gpu_instance = part, .compute_instance = 0};
}

/* List as many processes as `count` has room for, and set it to how many there are. */
static nvmlReturn_t list_processes(nvmlDevice_t handle, unsigned *count, nvmlProcessInfo_t *processes,
                                   bool only_graphics)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(count);
    sim_settle(&sim);
    unsigned room = processes ? *count : 0;
    *count = 0;
    for (int index = 0; index < sim.state->slots_touched; index++) {
        struct slot *slot = &sim.state->slots[index];
        uint64_t bytes = slot->listed_bytes[device];
        bool uses_device = slot->used && (bytes || slot->contexts[device]);
        if (!uses_device)
            continue;
        pid_t pid = sim_slot_pid(&sim, index);
        if (pid <= 0)
            continue;
        if (only_graphics && !is_named_in("graphics", pid))
            continue;
        if (part != WHOLE_GPU && part_of(pid) != part)
            continue;
        if (*count < room)
            processes[*count] = describe_process(pid, bytes, part);
        *count += 1;
    }
    return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t handle, unsigned *count,
                                                            nvmlProcessInfo_t *processes)
{
    return list_processes(handle, count, processes, false);
}

EXPORT nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t handle, unsigned *count,
                                                            nvmlProcessInfo_t *processes)
{
    return list_processes(handle, count, processes, false);
}

EXPORT nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t handle, unsigned *count,
                                                             nvmlProcessInfo_t *processes)
{
    return list_processes(handle, count, processes, true);
}

EXPORT nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t handle, unsigned *count,
                                                               void *processes)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(count);
    *count = 0;
    return NVML_SUCCESS;
}

/* The simulated GPU never faults, so every wait for an event times out. */
EXPORT nvmlReturn_t nvmlEventSetCreate(void **set)
{
    BEGIN_CALL;
    REQUIRE(set);
    *set = &sim;
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlEventSetFree(void *set)
{
    BEGIN_CALL;
    REQUIRE(set == &sim);
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, uint64_t types, void *set)
{
    BEGIN_DEVICE_CALL(handle);
    REQUIRE(set == &sim);
    return NVML_SUCCESS;
}

EXPORT nvmlReturn_t nvmlEventSetWait_v2(void *set, void *event, unsigned timeout_ms)
{
    usleep(timeout_ms * 1000);
    BEGIN_CALL;
    REQUIRE(set == &sim && event);
    return NVML_ERROR_TIMEOUT;
}
