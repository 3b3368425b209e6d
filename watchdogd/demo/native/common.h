/* What the stand-in libcuda and NVML share between processes, through the simulation's folder.
 *
 * No process ever waits long on another: the daemon stops and kills workers at any instruction.
 */
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)
#define EXPORT __attribute__((visibility("default")))

#define SIM_DIR_VARIABLE "GPU_WATCHDOGD_SIM_DIR"
#define MAX_DEVICES 8  /* as in gpu.py */
#define MAX_SLOTS 1024 /* processes that can use one simulation at once */
#define UUID_BUFFER_BYTES 64
#define PATH_BUFFER_BYTES 32 /* a short name and a number */
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define UUID_FORMAT "GPU-51a00000-0000-4000-8000-%012x"

/* gpu.py's Backing and Accounting. */
enum backing { BACKING_NONE, BACKING_RAM, BACKING_MODULE };
enum accounting { IN_NO_RSS, IN_RSS_SHMEM, IN_RSS_ANON };

/* SimulatedGpu's arguments, which gpu.py explains and packs in this order. */
struct config {
    uint64_t discrete;
    uint64_t backing;
    uint64_t devices;
    uint64_t device_total;
    uint64_t context_overhead;
    uint64_t host_total; /* 0 if there is no simulated host */
    uint64_t host_available;
    uint64_t host_cache;
    uint64_t host_swap;
    uint64_t host_cma;
    uint64_t accounting;
    uint64_t pinned_shared;
    uint64_t managed_mapped;
};

/* One process's use of the driver. It lasts as long as any copy of that process's nvidiactl descriptor. */
struct slot {
    _Atomic uint64_t used;
    _Atomic uint64_t host_bytes;
    _Atomic uint64_t shared_bytes;              /* the part of host_bytes that is shared memory */
    _Atomic uint64_t listed_bytes[MAX_DEVICES]; /* what NVML reports */
    _Atomic uint64_t contexts[MAX_DEVICES];
    /* The PID, and the namespace in which it means something, for when the process is dead. */
    _Atomic uint64_t pid;
    _Atomic uint64_t pid_namespace;
};

/* Memory in use outside the simulated allocations, as gpu.py's OtherMemory names it. */
enum { OTHER_ANONYMOUS, OTHER_DRIVER, OTHER_TMPFS, OTHER_HUGE_PAGES, OTHERS };

/* The file named state, which every process maps. */
struct state {
    struct config config;
    _Atomic uint64_t generation;    /* counts the changes to meminfo */
    _Atomic uint64_t slots_touched; /* no slot from this index on has ever been used */
    _Atomic uint64_t most_taken;    /* the most host memory that was in use at once, beyond that at the start */
    _Atomic uint64_t other[OTHERS];
    struct slot slots[MAX_SLOTS];
};

/* One process's view of the simulation. */
struct sim {
    struct state *state;
    int folder_fd;
    int state_fd;
    int control_fd; /* dev/nvidiactl */
    int meminfo_fd;
    int own_slot; /* -1 until sim_claim_slot */
};

/* Map the state and open the control device. */
bool sim_open(struct sim *sim, const char *folder);
bool sim_open_control(struct sim *sim);
/* Take the first slot that no process holds. */
bool sim_claim_slot(struct sim *sim);
/* Give back the memory of every slot whose last descriptor has closed. */
void sim_settle(struct sim *sim);
/* Return the slot's PID as the caller sees it, or 0 if it is outside the caller's namespace. */
pid_t sim_slot_pid(struct sim *sim, int index);
uint64_t sim_device_used(struct sim *sim, unsigned device);
/* Lock or unlock one byte of a file, without waiting. */
bool sim_lock_byte(int fd, int command, short type, off_t byte);
void sim_raise_to_at_least(_Atomic uint64_t *counter, uint64_t least);
/* Rewrite the simulated host's meminfo, if there is such a host. */
void sim_publish_meminfo(struct sim *sim);

static inline uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t saturating_sub(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t round_down(uint64_t size, uint64_t unit) { return size / unit * unit; }
static inline uint64_t round_up(uint64_t size, uint64_t unit) { return round_down(size + unit - 1, unit); }
#pragma GCC visibility pop
