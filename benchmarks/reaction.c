/* One trial of reaction.py, inside the guest: reaction FLOOR_KIB REST_MS.
 *
 * A child that holds the GPU takes anonymous memory at 200 MiB/s, and notes when MemAvailable first reads below
 * the floor. With a rest, it first creeps to just above the floor and waits there. It also notes its last step.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define STEP_KIB 512
#define KIB_PER_MS 204.8
#define RESTS_ABOVE_KIB 8192
#define LOOK_EVERY_US 100000 /* the shortest freeze lasts several times as long */

int cuInit(int), cuMemAlloc_v2(long *, long);

static volatile struct {
    double started_ms, crossed_ms, ran_ms;
} *marks;

static double now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static long available_kib(void)
{
    static int meminfo;
    char text[256] = "";

    meminfo = meminfo ?: open("/proc/meminfo", O_RDONLY);
    if (pread(meminfo, text, sizeof text - 1, 0) <= 0)
        exit(1);
    return atol(strchr(strstr(text, "MemAvailable"), ' '));
}

static void take_step(void)
{
    mmap(0, STEP_KIB << 10, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

/* Tells whether a process is in a ptrace stop, which its parent's wait does not report. */
static int is_frozen(pid_t pid)
{
    char path[32], text[64] = "";

    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int file = open(path, O_RDONLY);

    if (read(file, text, sizeof text - 1) <= 0)
        exit(1);
    close(file);
    return strstr(text, ") t ") != NULL;
}

/* Ends the trial. */
static void stop(int number)
{
    raise(SIGSTOP);
}

static void grow(long floor_kib, long rest_ms)
{
    long address, left;

    prctl(PR_SET_NAME, "grower");
    signal(SIGTERM, stop);
    cuInit(0);
    cuMemAlloc_v2(&address, 1 << 20);
    while (rest_ms && (left = available_kib() - floor_kib) > RESTS_ABOVE_KIB) {
        take_step();
        usleep(left > 64 << 10 ? 0 : 250000 * STEP_KIB / left);
    }
    usleep(rest_ms * 1000);
    if (available_kib() < floor_kib) /* crossed at an unknown time, as when khugepaged takes 16 MiB at once */
        stop(0);
    marks->started_ms = now_ms();
    for (long steps = 1;; steps++) {
        take_step();
        marks->ran_ms = now_ms();
        if (!marks->crossed_ms && available_kib() < floor_kib)
            marks->crossed_ms = marks->ran_ms;

        double ahead_ms = marks->started_ms + steps * STEP_KIB / KIB_PER_MS - now_ms();

        if (ahead_ms > 0)
            usleep(ahead_ms * 1000);
    }
}

int main(int count, char **words)
{
    int status;

    prctl(PR_SET_NAME, "dash"); /* the config protects this name, and a shell's protection leaves out its child */
    marks = mmap(0, sizeof *marks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();

    if (!child)
        grow(atol(words[1]), atol(words[2]));
    while (!waitpid(child, &status, WUNTRACED | WNOHANG) && !(marks->crossed_ms && is_frozen(child)))
        usleep(LOOK_EVERY_US);
    kill(child, SIGKILL);
    wait(0);
    if (!marks->started_ms)
        puts("spoilt");
    else if (!marks->crossed_ms)
        puts("before");
    else
        printf("%.1f\n", marks->ran_ms - marks->crossed_ms);
}
