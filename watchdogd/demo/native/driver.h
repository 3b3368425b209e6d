/* The inside of the stand-in libcuda. One lock covers all of a process's state.
 *
 * No export calls another, as a probe on each would then count one call twice. The addresses that
 * it hands out, pinned ones too, are only names: nothing is mapped there.
 */
#pragma once
#include "common.h"

#include <stddef.h>
#include <sys/queue.h>

#pragma GCC visibility push(hidden)

typedef enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_DEINITIALIZED = 4,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_OPERATING_SYSTEM = 304,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713,
} CUresult;

/* A gate on aarch64 must cope with entry points that sign their return address and those that do not. */
#ifdef __aarch64__
#define SIGNED __attribute__((target("branch-protection=pac-ret")))
#else
#define SIGNED
#endif
#define UNSIGNED
#define SIGNED_EXPORT EXPORT SIGNED

/* An export as NVIDIA builds them: a stub that calls on through a table. Those that UCX or comfy-aimdo
 * patch must be so, or they are probed only process by process. The others stay plain, so that both kinds of probe
 * point are in use. */
#define SHUT_DOWN 0x321cba00
extern unsigned driver_state;
#define STUBBED(attributes, name, ...)                                                  \
    static attributes CUresult name##_body(__VA_ARGS__);                                \
    __attribute__((visibility("hidden")))                                               \
    CUresult (*name##_slot)(long, long, long, long, long) = (void *)name##_body;        \
    EXPORT CUresult name(long a, long b, long c, long d, long e)                        \
    {                                                                                   \
        if (__builtin_expect(driver_state == SHUT_DOWN, 0))                             \
            return CUDA_ERROR_DEINITIALIZED;                                            \
        return name##_slot(a, b, c, d, e);                                              \
    }                                                                                   \
    static attributes CUresult name##_body(__VA_ARGS__)

#define TRY(call)                  \
    do {                           \
        CUresult failure = (call); \
        if (failure)               \
            return failure;        \
    } while (0)
#define REQUIRE(condition)                   \
    do {                                     \
        if (!(condition))                    \
            return CUDA_ERROR_INVALID_VALUE; \
    } while (0)
/* Opens every export: holds the lock until it returns. */
#define BEGIN_CALL                                              \
    __attribute__((cleanup(leave))) CUresult entered = enter(); \
    TRY(entered)

/* The first six are simLiveBytes' argument, and are named in cuda.py. */
enum kind {
    DEVICE,
    PINNED,
    MANAGED,
    ASYNC,
    CREATED,
    ARRAY,
    GRAPH,
    IMPORTED,
    IMPORTED_HANDLE,
    POOL,
    CONTEXT,
    RESERVATION,
    MAPPING,
    REGISTRATION,
    KINDS
};

/* How both CUmemAllocationProp and CUmemPoolProps begin. */
struct properties {
    int type, handle_types, location_type, location_id;
};

/* Anything that has an address or a handle. */
struct block {
    uint64_t address, size;
    enum kind kind;
    unsigned device;
    /* Bytes that it really holds, and whether they are host memory whatever the model. */
    uint64_t held;
    bool on_host, managed;
    /* The context of an allocation, the pool of an async one, or the handle of a mapping. */
    struct block *owner;
    uint64_t references, mappings;
    union {
        struct {
            uint64_t used, threshold;
            bool destroyed;
        } pool;
        struct {
            int fd;
            bool open;
        } shared;
        struct {
            void *graph;
            bool freed;
        } node;
        struct {
            uint8_t *touched;
            char *mapping; /* of the guest's module, which then keeps the pages */
        } range;
        bool active;
    };
    LIST_ENTRY(block) link;
};

enum mirrored { MIRROR_DEVICE, MIRROR_PINNED, MIRROR_MANAGED, MIRRORS };
struct mirror {
    char *start;
    uint64_t bytes, mapped;
    int fd;
};

struct process {
    struct mirror mirrors[MIRRORS];
    struct sim sim;
    unsigned device_count, devices[MAX_DEVICES];
    uint64_t host_bytes, live[KINDS];
    LIST_HEAD(, block) blocks[KINDS];
    void *own_addresses, *mapped_addresses, *registered_addresses;
    uint64_t next_address;
    struct spare *spares[64];
    struct block *primary[MAX_DEVICES], *default_pool[MAX_DEVICES], *default_host_pool, *default_managed_pool;
    unsigned exported_handles;
};
extern struct process self;

CUresult enter(void);
void leave(CUresult *entered);
/* Makes the block hold this many bytes, taking or giving back the difference. */
CUresult hold(struct block *block, uint64_t bytes);

bool backing_open(void);
bool backing_resize(uint64_t bytes);
/* Has the guest's module touch part of a managed range. At a rate of 0 it waits for the end. */
bool backing_fill(struct block *block, uint64_t offset, uint64_t size, uint64_t bytes_per_s);
void mirror_in_rss(enum mirrored what, int64_t change);

/* A block at a new address, which holds nothing yet. */
CUresult block_new(enum kind kind, uint64_t size, unsigned device, struct block **block);
/* Likewise, on the device or host that the properties name. */
CUresult block_located(enum kind kind, uint64_t size, const struct properties *properties,
                       struct block **block);
/* A mapping or registration at the caller's address. NULL if it overlaps another. */
struct block *block_place(enum kind kind, uint64_t address, uint64_t size);
struct block *block_overlapping(enum kind kind, uint64_t address, uint64_t size);
struct block *block_at(enum kind kind, uint64_t address);
/* Keeps a new block and writes out its address if it can hold the bytes, else drops it. */
CUresult block_commit(struct block *block, uint64_t bytes, uint64_t *address);
void block_free(struct block *block);

/* The body may free the block. */
#define EACH_BLOCK(each, kind)                                            \
    for (struct block *each = LIST_FIRST(&self.blocks[kind]), *following; \
         each && (following = LIST_NEXT(each, link), true); each = following)

CUresult check_device(int device);
/* The thread's context. With none, device 0's primary one, as the runtime would choose. */
CUresult current_context(struct block **context);
void forget_contexts(void);
CUresult free_device_memory(uint64_t address);
void pool_return(struct block *allocation);
void collect_exported_handles(void);
#pragma GCC visibility pop
