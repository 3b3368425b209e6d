/* Which processes use the driver. Two locks on each slot's byte let the kernel answer that, even after a SIGKILL.
 * An open-file lock on nvidiactl, which forks inherit, keeps the slot alive. A process lock on the state file
 * names the slot's owner in the PID namespace of whoever asks.
 */
#include "common.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool sim_lock_byte(int fd, int command, short type, off_t byte)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(fd, command, &lock) == 0;
}

bool sim_open_control(struct sim *sim)
{
    sim->control_fd = openat(sim->folder_fd, "dev/nvidiactl", O_RDWR | O_CLOEXEC);
    return sim->control_fd >= 0;
}

static struct state *map_state(int fd)
{
    /* gpu.py wrote only the config. The rest starts as zeroes. */
    if (ftruncate(fd, sizeof(struct state)) != 0)
        return NULL;
    struct state *state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return state == MAP_FAILED ? NULL : state;
}

bool sim_open(struct sim *sim, const char *folder)
{
    *sim = (struct sim){.own_slot = -1};
    if (!folder)
        return false;
    sim->folder_fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (sim->folder_fd < 0)
        return false;
    sim->state_fd = openat(sim->folder_fd, "state", O_RDWR | O_CLOEXEC);
    struct state *state = map_state(sim->state_fd);
    if (!state || !sim_open_control(sim)) {
        close(sim->state_fd);
        close(sim->folder_fd);
        return false;
    }
    sim->state = state;
    sim->meminfo_fd = openat(sim->folder_fd, "proc/meminfo", O_WRONLY | O_CLOEXEC);
    return true;
}

static uint64_t pid_namespace(void)
{
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

static void clear_slot(struct sim *sim, struct slot *slot)
{
    slot->used = 0;
    for (int device = 0; device < MAX_DEVICES; device++) {
        slot->contexts[device] = 0;
        slot->listed_bytes[device] = 0;
    }
    slot->shared_bytes = 0;
    uint64_t released = atomic_exchange(&slot->host_bytes, 0);
    if (released)
        sim_publish_meminfo(sim);
}

void sim_raise_to_at_least(_Atomic uint64_t *counter, uint64_t least)
{
    uint64_t seen = *counter;
    while (seen < least) {
        if (atomic_compare_exchange_weak(counter, &seen, least))
            return;
    }
}

bool sim_claim_slot(struct sim *sim)
{
    for (int index = 0; index < MAX_SLOTS; index++) {
        if (!sim_lock_byte(sim->control_fd, F_OFD_SETLK, F_WRLCK, index))
            continue;
        struct slot *slot = &sim->state->slots[index];
        clear_slot(sim, slot);
        sim_lock_byte(sim->state_fd, F_SETLK, F_WRLCK, index);
        slot->pid = getpid();
        slot->pid_namespace = pid_namespace();
        slot->used = 1;
        sim_raise_to_at_least(&sim->state->slots_touched, index + 1);
        sim->own_slot = index;
        return true;
    }
    return false;
}

void sim_settle(struct sim *sim)
{
    for (int index = 0; index < sim->state->slots_touched; index++) {
        struct slot *slot = &sim->state->slots[index];
        if (index == sim->own_slot || !slot->used)
            continue;
        /* Taking the lock, not just testing it, keeps a new owner out while the slot is cleared. */
        if (sim_lock_byte(sim->control_fd, F_OFD_SETLK, F_WRLCK, index)) {
            clear_slot(sim, slot);
            sim_lock_byte(sim->control_fd, F_OFD_SETLK, F_UNLCK, index);
        }
    }
}

pid_t sim_slot_pid(struct sim *sim, int index)
{
    struct slot *slot = &sim->state->slots[index];
    /* Unlike F_GETLK, this also reports the caller's own process lock. */
    struct flock lock = {.l_type = F_WRLCK, .l_start = index, .l_len = 1};
    bool owner_is_alive = fcntl(sim->state_fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    if (!owner_is_alive)
        return slot->pid_namespace == pid_namespace() ? slot->pid : 0;
    /* Remember the PID as this namespace sees it, for when the owner is dead. */
    if (lock.l_pid > 0 && lock.l_pid != slot->pid) {
        slot->pid = lock.l_pid;
        slot->pid_namespace = pid_namespace();
    }
    return lock.l_pid;
}

uint64_t sim_device_used(struct sim *sim, unsigned device)
{
    uint64_t used = 0;
    for (int index = 0; index < sim->state->slots_touched; index++)
        used += sim->state->slots[index].listed_bytes[device];
    return used;
}
