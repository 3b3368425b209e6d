// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* What the probes need from clang and libbpf. bcc.h is the other half of the pair. */

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#define INLINE static inline __attribute__((always_inline))
#define PROGRAM(type, name) __attribute__((section(type), used)) int name(u64 *ctx)

/* A placeholder: the daemon makes the real map and hands it over with bpf_map__reuse_fd(). */
#define DECLARE_MAP(name) struct { int (*type)[1]; } name##_map __attribute__((section(".maps"), used));
#define MAP(name) ((void *)&name##_map)

#define STEP(name) static long name
#define STEP_POINTER(name) name

/* The kernel offers the helpers that read user memory to GPL-compatible programs only. */
char LICENSE[] __attribute__((section("license"), used)) = "Dual MIT/GPL";
