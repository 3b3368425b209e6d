"""The functions of libcuda that are probed: what each does, its arguments, and who else patches it."""

from collections.abc import Mapping
from typing import TypeVar

from watchdogd.kernel.layout import Op

_Key = TypeVar("_Key")


def _by_name(table: Mapping[_Key, str]) -> dict[str, _Key]:
    """Invert a table whose values are names with spaces between them."""
    inverted = {}
    for key, names in table.items():
        for name in names.split():
            inverted[name] = key
    return inverted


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
    Op.MEM_INFO: "cuMemGetInfo_v2",
    Op.TOTAL_MEM: "cuDeviceTotalMem_v2",
}
SYMBOLS = _by_name(_NAMES)
# These get no return probe.
ENTRY_ONLY = {Op.INIT, Op.CTX_SET, Op.CTX_PUSH, Op.CTX_POP}
# These have a return probe of their own, which corrects the driver's answer.
QUESTIONS = {Op.MEM_INFO, Op.TOTAL_MEM}
# By the widths of their arguments in bytes, as cuda.h declares them.
_SIGNATURES: dict[tuple[int, ...], str] = {
    (4,): "cuInit cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 "
    "cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2",
    (8,): "cuMemFree_v2 cuMemFreeHost cuMemPoolDestroy cuMemRelease cuCtxDestroy cuCtxDestroy_v2 cuCtxSetCurrent "
    "cuCtxPushCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent cuCtxPopCurrent_v2",
    (8, 4): "cuDevicePrimaryCtxRetain cuDeviceTotalMem_v2",
    (8, 8): "cuMemAlloc_v2 cuMemAllocHost_v2 cuMemFreeAsync cuMemFreeAsync_ptsz cuMemPoolCreate cuMemPoolTrimTo "
    "cuMemUnmap cuMemRetainAllocationHandle cuArrayCreate_v2 cuArray3DCreate_v2 cuMemGetInfo_v2",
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
ARGUMENT_WIDTHS = _by_name(_SIGNATURES)
# UCX and comfy-aimdo overwrite the first instructions of these. Neither can relocate a breakpoint, and one that is set
# over a patch crashes the job.
PATCHED_BY_UCX = {
    "cuMemAlloc_v2",
    "cuMemAllocPitch_v2",
    "cuMemAllocManaged",
    "cuMemAllocAsync",
    "cuMemAllocFromPoolAsync",
    "cuMemFree_v2",
    "cuMemFreeHost",
    "cuMemFreeAsync",
    "cuMemMap",
    "cuMemUnmap",
}
PATCHED_BY_AIMDO = {
    "cuMemAlloc_v2",
    "cuMemAllocAsync",
    "cuMemAllocAsync_ptsz",
    "cuMemFree_v2",
    "cuMemFreeAsync",
    "cuMemFreeAsync_ptsz",
}
PATCHED = PATCHED_BY_UCX | PATCHED_BY_AIMDO
UNDONE_BY = {
    Op.ALLOC: Op.FREE,
    Op.ALLOC_PITCH: Op.FREE,
    Op.ALLOC_MANAGED: Op.FREE,
    Op.ALLOC_PINNED: Op.FREE,
    Op.ALLOC_POOL: Op.FREE,
    Op.MAP: Op.UNMAP,
}
