/* libcuda's allocators as functions that do their own work: each counts its call, and says "not initialised".
 *
 * In assembly, so that they begin with instructions that UCX can relocate, whatever the compiler. Define one shape:
 *   EARLY_FRAME  starts with its frame, so only its first instruction can be probed.
 *   LATE_FRAME   first tests for a driver that has shut down.
 *   SPOILT_SIZE  is as LATE_FRAME, but changes its second argument before the frame.
 *   EARLY_WORK   is as LATE_FRAME, but counts the call before the frame.
 */
#ifdef __x86_64__
#define TEST_STATE cmpl $0x321cba00, state(%rip); je 1f
#define ENTER push %rbp; mov %rsp, %rbp; push %r12; sub $8, %rsp; mov $3, %eax
#define COUNT incl calls(%rip)
#define SPOIL add $64, %rsi
#define LEAVE leave; ret
#define SHUT_DOWN mov $4, %eax; ret
#else
#define TEST_STATE adrp x7, state; mov w6, 0xba00; movk w6, 0x321c, lsl 16; \
    ldr w7, [x7, :lo12:state]; cmp w7, w6; b.eq 1f
#define ENTER stp x29, x30, [sp, -32]!; mov x29, sp; stp x19, x20, [sp, 16]; mov w0, 3
#define COUNT adrp x7, calls; ldr w6, [x7, :lo12:calls]; add w6, w6, 1; str w6, [x7, :lo12:calls]
#define SPOIL add x1, x1, 64
#define LEAVE ldp x29, x30, [sp], 32; ret
#define SHUT_DOWN mov w0, 4; ret
#endif

.macro allocator name
    .globl \name
    .type \name, %function
    .balign 64
\name:
#ifndef EARLY_FRAME
    TEST_STATE
#endif
#ifdef SPOILT_SIZE
    SPOIL
#endif
#ifdef EARLY_WORK
    COUNT
#endif
    ENTER
    COUNT
    LEAVE
1:  SHUT_DOWN
    .size \name, . - \name
.endm

.text
.irp name, cuMemAlloc_v2, cuMemAllocPitch_v2, cuMemAllocManaged, cuMemAllocAsync, cuMemAllocAsync_ptsz
    allocator \name
.endr
.irp name, cuMemAllocFromPoolAsync, cuMemHostAlloc, cuMemCreate, cuMemMap, cuMemUnmap
    allocator \name
.endr
.irp name, cuMemFree_v2, cuMemFreeHost, cuMemFreeAsync, cuMemFreeAsync_ptsz
    allocator \name
.endr

.data
.balign 4
state: .long 0
calls: .long 0
.skip 8192 /* UCX may relocate an adrp to somewhere in the next page */

.section .note.GNU-stack, "", %progbits
