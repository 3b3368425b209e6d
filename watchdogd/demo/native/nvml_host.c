/* The calls through which gpu.py keeps the simulated host's meminfo up to date. They are in this library because
 * the daemon takes any process that maps libcuda for a GPU process. The caller serialises calls on one handle.
 */
#include "common.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

EXPORT struct sim *simHostOpen(const char *folder)
{
    struct sim *sim = malloc(sizeof *sim);
    if (!sim || !sim_open(sim, folder)) {
        free(sim);
        return NULL;
    }
    sim_publish_meminfo(sim);
    return sim;
}

EXPORT void simHostSettle(struct sim *sim) { sim_settle(sim); }

EXPORT uint64_t simHostMostTaken(struct sim *sim) { return sim->state->most_taken; }

/* Set the memory in use outside the simulated allocations. */
EXPORT void simHostSetOther(struct sim *sim, unsigned kind, uint64_t bytes)
{
    sim->state->other[kind] = bytes;
    sim_publish_meminfo(sim);
}

EXPORT void simHostClose(struct sim *sim)
{
    munmap(sim->state, sizeof *sim->state);
    close(sim->meminfo_fd);
    close(sim->control_fd);
    close(sim->state_fd);
    close(sim->folder_fd);
    free(sim);
}
