// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* What the probes need from BCC. libbpf.h is the other half of the pair. */

#define INLINE static inline __attribute__((always_inline))
#define PROGRAM(type, name) __attribute__((section(".bpf.fn." #name), used)) int name(u64 *ctx)

/* The daemon makes the maps, and defines FD_<name> for each. */
#define DECLARE_MAP(name)
#define MAP(name) ((void *)bpf_pseudo_fd(1, FD_##name))

/* BCC cannot link a bpf_loop() callback. Each is compiled alone, and kernel/bytecode.py links it by its number. */
#define STEP(name) __attribute__((section(".bpf.fn." #name), used)) long name
#define STEP_POINTER(name) ((void *)bpf_pseudo_fd(4, STEP_##name))
