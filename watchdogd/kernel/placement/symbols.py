"""Which of libcuda's functions are probed, and as what."""

from watchdogd.kernel.layout import Op

_NAMES = {
    Op.INIT: "cuInit",
    Op.ALLOC: "cuMemAlloc_v2",
    Op.ALLOC_PITCH: "cuMemAllocPitch_v2",
    Op.ALLOC_MANAGED: "cuMemAllocManaged",
    Op.ALLOC_PINNED: "cuMemAllocHost_v2 cuMemHostAlloc",
    Op.ALLOC_POOL: "cuMemAllocAsync cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz",
    Op.CREATE: "cuMemCreate",
    Op.FREE: "cuMemFree_v2 cuMemFreeHost cuMemFreeAsync cuMemFreeAsync_ptsz",
    Op.POOL_CREATE: "cuMemPoolCreate",
    Op.POOL_GET: "cuMemGetDefaultMemPool cuMemGetMemPool",
    Op.POOL_TRIM: "cuMemPoolTrimTo",
    Op.POOL_DESTROY: "cuMemPoolDestroy",
    Op.POOL_SET: "cuMemPoolSetAttribute",
    Op.MAP: "cuMemMap",
    Op.UNMAP: "cuMemUnmap",
    Op.RELEASE: "cuMemRelease",
    Op.RETAIN: "cuMemRetainAllocationHandle",
    Op.EXPORT: "cuMemExportToShareableHandle",
    Op.IMPORT: "cuMemImportFromShareableHandle",
    Op.ARRAY: "cuArrayCreate_v2 cuArray3DCreate_v2 cuMipmappedArrayCreate",
    Op.GRAPH: "cuGraphAddMemAllocNode",
    Op.CTX_CREATE: "cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4",
    Op.CTX_DESTROY: "cuCtxDestroy cuCtxDestroy_v2",
    Op.CTX_SET: "cuCtxSetCurrent",
    Op.CTX_PUSH: "cuCtxPushCurrent cuCtxPushCurrent_v2",
    Op.CTX_POP: "cuCtxPopCurrent cuCtxPopCurrent_v2",
    Op.PRIMARY_RETAIN: "cuDevicePrimaryCtxRetain",
    # cudart 13 calls the unsuffixed forms of these two.
    Op.PRIMARY_RELEASE: "cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2",
    Op.PRIMARY_RESET: "cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2",
}
SYMBOLS = {name: op for op, names in _NAMES.items() for name in names.split()}
ENTRY_ONLY = {Op.INIT, Op.CTX_SET, Op.CTX_PUSH, Op.CTX_POP}
# By the widths of their arguments in bytes, as cuda.h declares them.
_SIGNATURES = {
    (4,): "cuInit cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 "
    "cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2",
    (8,): "cuMemFree_v2 cuMemFreeHost cuMemPoolDestroy cuMemRelease cuCtxDestroy cuCtxDestroy_v2 cuCtxSetCurrent "
    "cuCtxPushCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent cuCtxPopCurrent_v2",
    (8, 4): "cuDevicePrimaryCtxRetain",
    (8, 8): "cuMemAlloc_v2 cuMemAllocHost_v2 cuMemFreeAsync cuMemFreeAsync_ptsz cuMemPoolCreate cuMemPoolTrimTo "
    "cuMemUnmap cuMemRetainAllocationHandle cuArrayCreate_v2 cuArray3DCreate_v2",
    (8, 4, 4): "cuCtxCreate_v2",
    (8, 4, 8): "cuMemPoolSetAttribute",
    (8, 8, 4): "cuMemAllocManaged cuMemHostAlloc cuMemGetDefaultMemPool cuMemGetMemPool "
    "cuMemImportFromShareableHandle cuMipmappedArrayCreate",
    (8, 8, 8): "cuMemAllocAsync cuMemAllocAsync_ptsz",
    (8, 8, 4, 4): "cuCtxCreate_v4",
    (8, 8, 4, 8): "cuMemExportToShareableHandle",
    (8, 8, 8, 8): "cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz cuMemCreate",
    (8, 8, 4, 4, 4): "cuCtxCreate_v3",
    (8, 8, 8, 8, 4): "cuMemAllocPitch_v2",
    (8, 8, 8, 8, 8): "cuMemMap cuGraphAddMemAllocNode",
}
ARGUMENT_WIDTHS = {name: widths for widths, names in _SIGNATURES.items() for name in names.split()}
# UCX and comfy-aimdo overwrite the first instructions of these. Neither can relocate a breakpoint, and one that is set
# over a patch crashes the job.
PATCHED_BY_UCX = {
    *("cuMemAlloc_v2", "cuMemAllocPitch_v2", "cuMemAllocManaged", "cuMemAllocAsync", "cuMemAllocFromPoolAsync"),
    *("cuMemFree_v2", "cuMemFreeHost", "cuMemFreeAsync", "cuMemMap", "cuMemUnmap"),
}
PATCHED_BY_AIMDO = {
    *("cuMemAlloc_v2", "cuMemAllocAsync", "cuMemAllocAsync_ptsz"),
    *("cuMemFree_v2", "cuMemFreeAsync", "cuMemFreeAsync_ptsz"),
}
PATCHED = PATCHED_BY_UCX | PATCHED_BY_AIMDO
UNDONE_BY = {
    **dict.fromkeys((Op.ALLOC, Op.ALLOC_PITCH, Op.ALLOC_MANAGED, Op.ALLOC_PINNED, Op.ALLOC_POOL), Op.FREE),
    Op.MAP: Op.UNMAP,
}
