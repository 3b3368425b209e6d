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

/* On aarch64 the gate must cope with entry points that sign their return address (pointer authentication)
 * and with those that do not, so this library has both. */
#ifdef __aarch64__
#define SIGNED __attribute__((target("branch-protection=pac-ret")))
#else
#define SIGNED
#endif
#define UNSIGNED
#define SIGNED_EXPORT EXPORT SIGNED

/* Define an export as NVIDIA builds them: a stub that checks for shutdown and then jumps through a pointer to
 * the body. The exports that UCX or comfy-aimdo patch must have this shape, or the daemon can probe them only
 * process by process. The others stay plain, so that both kinds of probe point are in use. */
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

/* Return early if the call fails. */
#define TRY(call)                  \
    do {                           \
        CUresult failure = (call); \
        if (failure)               \
            return failure;        \
    } while (0)
/* Return early if an argument is bad. */
#define REQUIRE(condition)                   \
    do {                                     \
        if (!(condition))                    \
            return CUDA_ERROR_INVALID_VALUE; \
    } while (0)
/* The first line of every export. It holds the process's lock until the export returns. */
#define BEGIN_CALL                                              \
    __attribute__((cleanup(leave))) CUresult entered = enter(); \
    TRY(entered)

/* What a block is. The first six are simLiveBytes' argument, and tests/cuda.py names them in this order. */
enum kind {
    DEVICE,
    PINNED,
    MANAGED,
    ASYNC,   /* from a pool */
    CREATED, /* by cuMemCreate */
    ARRAY,
    GRAPH,
    IMPORTED,
    IMPORTED_HANDLE,
    POOL,
    CONTEXT,
    RESERVATION,  /* by cuMemAddressReserve */
    MAPPING,      /* by cuMemMap */
    REGISTRATION, /* by cuMemHostRegister */
    KINDS
};

/* The size of a block whose address serves only as a handle. */
#define HANDLE_SIZE 1
/* Addresses are handed out in spans of 2^order bytes. */
#define ORDERS 64

/* How both CUmemAllocationProp and CUmemPoolProps begin. */
struct properties {
    int type;
    int handle_types;
    int location_type;
    int location_id;
};

/* Anything that has an address or a handle. */
struct block {
    uint64_t address;
    uint64_t size;
    enum kind kind;
    unsigned device;
    uint64_t held; /* the bytes of memory that it really takes */
    bool on_host;  /* those bytes are host memory, even on a discrete GPU */
    bool managed;
    /* The context of an allocation, the pool of an async one, or the handle of a mapping. */
    struct block *owner;
    uint64_t references;
    uint64_t mappings;
    union {
        struct { /* POOL */
            uint64_t used;
            uint64_t threshold; /* what a synchronisation leaves it */
            bool destroyed;
        } pool;
        struct { /* CREATED and IMPORTED_HANDLE: the shareable descriptor */
            int fd;
            bool open;
        } shared;
        struct { /* GRAPH */
            void *graph;
            bool freed;
        } node;
        struct { /* MANAGED */
            bool *touched; /* by page */
            char *mapping; /* of the guest's module, which then keeps the pages */
        } range;
        bool active; /* CONTEXT */
    };
    LIST_ENTRY(block) link;
};

/* A mapping that makes one kind of simulated memory show in RSS. See cuda_rss.c. */
enum mirrored { MIRROR_DEVICE, MIRROR_PINNED, MIRROR_MANAGED, MIRRORS };
struct mirror {
    char *start;
    uint64_t bytes;  /* of simulated memory */
    uint64_t mapped; /* the part of them that RSS shows */
    int fd;
};

/* All of this process's state. A forked child starts with none. */
struct process {
    struct mirror mirrors[MIRRORS];
    struct sim sim;
    unsigned device_count;
    unsigned devices[MAX_DEVICES]; /* the physical index of each visible device */
    uint64_t host_bytes;
    uint64_t live[KINDS]; /* the total size of the blocks of each kind */
    LIST_HEAD(, block) blocks[KINDS];
    /* Search trees of blocks. Mappings and registrations may overlap the library's own addresses. */
    void *own_addresses;
    void *mapped_addresses;
    void *registered_addresses;
    uint64_t next_offset; /* of the first address that was never handed out */
    struct free_address *free_addresses[ORDERS];
    struct block *primary[MAX_DEVICES]; /* each device's primary context */
    struct block *default_pool[MAX_DEVICES];
    struct block *default_host_pool;
    struct block *default_managed_pool;
    unsigned exported_handles;
};
extern struct process self;

/* cuda_process.c */
CUresult enter(void);
void leave(CUresult *entered);
/* Make the block take this many bytes of memory, by taking or giving back the difference. */
CUresult hold(struct block *block, uint64_t bytes);
CUresult check_device(int device);

/* cuda_backing.c */
bool backing_open(void);
/* Put real pages behind this many bytes of the process's host memory. */
bool backing_resize(uint64_t bytes);
/* Have the guest's module touch part of a managed range. At a rate of 0, wait until it is done. */
bool backing_fill(struct block *block, uint64_t offset, uint64_t size, uint64_t bytes_per_s);

/* cuda_rss.c */
void mirror_in_rss(enum mirrored what, int64_t change);

/* cuda_blocks.c */
/* Make a block at a new address. It takes no memory yet. */
CUresult block_new(enum kind kind, uint64_t size, unsigned device, struct block **block);
/* Make such a block on the device or host that the properties name. */
CUresult block_located(enum kind kind, uint64_t size, const struct properties *properties,
                       struct block **block);
/* Make a block at the caller's address. Return NULL if it would overlap another. */
struct block *block_place(enum kind kind, uint64_t address, uint64_t size);
struct block *block_overlapping(enum kind kind, uint64_t address, uint64_t size);
/* Find the block that starts at this address. */
struct block *block_at(enum kind kind, uint64_t address);
/* Give a new block its memory and write out its address. If the memory does not fit, free the block. */
CUresult block_commit(struct block *block, uint64_t bytes, uint64_t *address);
void block_free(struct block *block);

/* Loop over the blocks of one kind. The body may free the block. */
#define EACH_BLOCK(each, kind)                                            \
    for (struct block *each = LIST_FIRST(&self.blocks[kind]), *following; \
         each && (following = LIST_NEXT(each, link), true); each = following)

/* cuda_contexts.c */
/* Find the thread's context. If it has none, use device 0's primary one, as the runtime would. */
CUresult current_context(struct block **context);
void forget_contexts(void);

/* cuda_memory.c: free whatever cuMemFree may be given. */
CUresult free_device_memory(uint64_t address);
/* cuda_pools.c: free an async allocation. Its pool keeps the memory. */
void pool_return(struct block *allocation);
/* cuda_virtual.c: free the handles whose last shareable descriptor has closed. */
void collect_exported_handles(void);
#pragma GCC visibility pop
