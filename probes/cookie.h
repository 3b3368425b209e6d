// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * What a probe's attach cookie says of its function. watchdogd/kernel/placement/exits.py packs it.
 *
 * A refused call leaves through a `ret` of libcuda's own, so shadow stacks stay whole and the return probe runs.
 * The tracer sends the thread there. With WRITE_REGISTERS, for kernels that allow it, so can the probe.
 */

/* From the lowest bit: the op (5), BTI (1), the probe's offset in its page (12), the attachment (14), the exit (32). */
#define OP_OF(cookie) ((cookie) & 0x1f)
#define IS_GUARDED(cookie) ((cookie) >> 5 & 1)
#define PAGE_OFFSET_OF(cookie) ((cookie) >> 6 & 0xfff)
#define ATTACHMENT_OF(cookie) ((cookie) >> 18 & 0x3fff)
#define EXIT_DISTANCE_OF(cookie) ((s64)(cookie) >> 32)

INLINE u64 exit_address(u64 *regs, u64 cookie)
{
	return regs[R_IP] + EXIT_DISTANCE_OF(cookie);
}

/* Tell whether another probe on the same function has just sent the thread to the exit. */
INLINE int was_sent_to_exit(u64 *regs, u64 cookie)
{
	return (regs[R_IP] & 0xfff) != PAGE_OFFSET_OF(cookie);
}

/*
 * Tell whether the probe itself can make the call fail. Under aarch64's BTI the `ret` would fault unless pstate were
 * changed too, which from Linux 7.3.8 a probe may not do.
 */
INLINE int probe_can_refuse(u64 cookie)
{
#ifdef WRITE_REGISTERS
	return !IS_GUARDED(cookie);
#else
	return 0;
#endif
}

/* Make the call return CUDA_ERROR_OUT_OF_MEMORY without running the function. */
INLINE void refuse_in_probe(u64 *regs, u64 cookie)
{
#ifdef WRITE_REGISTERS
	/* The verifier takes a write only at a fixed offset, which `volatile` keeps clang from computing. */
	volatile u64 *writable = regs;

	writable[R_IP] = exit_address(regs, cookie);
	writable[R_RESULT] = OUT_OF_MEMORY;
#endif
}
