/* A library for LD_PRELOAD that gives a GPU process its own room in /proc/meminfo.
 *
 * On unified memory, vLLM, SGLang and llama.cpp size themselves by that file, which knows nothing of the reserve, of
 * limits or of guarantees. Each time the file is opened, this asks the daemon, and opens a corrected copy in its
 * place. If the daemon gives no figures, as for a process that uses no GPU, the real file is opened.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE /* which makes open() an inline function */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define MEMINFO "/proc/meminfo"
#define DEFAULT_RUNTIME_DIR "/run/gpu-watchdogd"
#define REQUEST "{\"command\":\"room\"}\n"
#define DEADLINE_S 1 /* a stuck daemon delays each reading by about this much */
#define ANSWER_BYTES 256
#define MEMINFO_BYTES 8192 /* five times the file's size */
#define LEAST_KIB 4 /* psutil takes a MemAvailable of 0 for a kernel's bug */

struct room {
    uint64_t free_kib;
    uint64_t total_kib;
};

/* Connect to the daemon's control socket. Returns -1 if that fails. */
static int connect_to_daemon(void)
{
    const char *runtime_dir = secure_getenv("GPU_WATCHDOGD_RUNTIME_DIR");
    if (!runtime_dir || !*runtime_dir)
        runtime_dir = DEFAULT_RUNTIME_DIR;
    int folder = openat(AT_FDCWD, runtime_dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return -1;

    /* The real path may not fit in sun_path. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/control.sock", folder);
    struct timeval deadline = {.tv_sec = DEADLINE_S};
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &deadline, sizeof(deadline));
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &deadline, sizeof(deadline));
    if (connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof(address)) != 0) {
        close(connection);
        connection = -1;
    }
    close(folder);
    return connection;
}

static bool ask_daemon(struct room *room)
{
    int connection = connect_to_daemon();
    if (connection < 0)
        return false;
    char answer[ANSWER_BYTES] = "";
    if (send(connection, REQUEST, strlen(REQUEST), MSG_NOSIGNAL) > 0)
        TEMP_FAILURE_RETRY(recv(connection, answer, sizeof(answer) - 1, 0));
    close(connection);

    unsigned long free_bytes;
    unsigned long total_bytes;
    if (sscanf(answer, "{\"free_bytes\":%lu,\"total_bytes\":%lu}", &free_bytes, &total_bytes) != 2)
        return false;
    room->free_kib = free_bytes / 1024 < LEAST_KIB ? LEAST_KIB : free_bytes / 1024;
    room->total_kib = total_bytes / 1024;
    return true;
}

/* Copy one line of the real file, corrected if it is one of the three that programs size themselves by. */
static void copy_line(int copy, const char *line, const struct room *room)
{
    unsigned long kib;
    if (sscanf(line, "MemTotal: %lu", &kib) == 1)
        dprintf(copy, "MemTotal:       %8lu kB\n", room->total_kib);
    else if (sscanf(line, "MemAvailable: %lu", &kib) == 1)
        dprintf(copy, "MemAvailable:   %8lu kB\n", room->free_kib);
    else if (sscanf(line, "MemFree: %lu", &kib) == 1 && kib > room->free_kib)
        dprintf(copy, "MemFree:        %8lu kB\n", room->free_kib);
    else
        dprintf(copy, "%s\n", line);
}

/* Make a corrected copy of the file in memory. Returns its descriptor, or -1. */
static int make_copy(const struct room *room, int flags)
{
    char text[MEMINFO_BYTES] = "";
    int real = openat(AT_FDCWD, MEMINFO, O_RDONLY | O_CLOEXEC);
    if (real < 0)
        return -1;
    ssize_t length = read(real, text, sizeof(text) - 1);
    close(real);
    if (length <= 0)
        return -1;

    int copy = memfd_create("meminfo", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);
    if (copy < 0)
        return -1;
    char *rest;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        copy_line(copy, line, room);
    lseek(copy, 0, SEEK_SET);
    return copy;
}

/* Open the corrected copy, if that is what should be read at this path. Returns -1 if not. */
static int open_corrected(const char *volatile path, int flags) /* volatile, since libc declares it never NULL */
{
    if (!path || strcmp(path, MEMINFO) != 0 || (flags & O_ACCMODE) != O_RDONLY)
        return -1;
    int earlier_errno = errno;
    struct room room;
    int copy = ask_daemon(&room) ? make_copy(&room, flags) : -1;
    errno = earlier_errno;
    return copy;
}

int open(const char *path, int flags, ...)
{
    int copy = open_corrected(path, flags);
    if (copy >= 0)
        return copy;
    va_list arguments;
    va_start(arguments, flags);
    bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    /* Not by dlsym(), which may allocate: some allocators open files as they start. */
    return openat(AT_FDCWD, path, flags, mode);
}

FILE *fopen(const char *path, const char *mode)
{
    bool only_reads = mode[0] == 'r' && !strchr(mode, '+');
    int copy = only_reads ? open_corrected(path, strchr(mode, 'e') ? O_CLOEXEC : 0) : -1;
    if (copy >= 0)
        return fdopen(copy, mode);
    static FILE *(*real_fopen)(const char *, const char *);
    if (!real_fopen)
        real_fopen = dlsym(RTLD_NEXT, "fopen");
    return real_fopen(path, mode);
}

/* On 64-bit machines these are the same functions. */
int open64(const char *path, int flags, ...) __attribute__((alias("open")));
FILE *fopen64(const char *path, const char *mode) __attribute__((alias("fopen")));
