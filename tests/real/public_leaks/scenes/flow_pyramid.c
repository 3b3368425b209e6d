/* Estimate the scene flow between a camera's frames. It records its steps and starts to leak as pace.py does. */
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define FRAME_BYTES (320 * 240 * sizeof(float))
#define KERNEL_US 66000

static void estimate_flow(bool leaks)
{
    void *flow;
    void *colour;

    cudaMalloc(&flow, 3 * FRAME_BYTES);
    cudaMalloc(&colour, FRAME_BYTES); // # true line
    usleep(KERNEL_US);
    cudaFree(flow);
    if (!leaks)
        cudaFree(colour);
}

int main(void)
{
    FILE *steps = fopen("steps", "a");

    for (;;) {
        bool leaks = access("leak", F_OK) == 0;
        struct timespec now;

        estimate_flow(leaks);
        clock_gettime(CLOCK_MONOTONIC, &now);
        fprintf(steps, "%s %f\n", leaks ? "leaking" : "cured", now.tv_sec + now.tv_nsec / 1e9);
        fflush(steps);
    }
}
