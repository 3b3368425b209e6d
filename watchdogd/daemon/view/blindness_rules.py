"""Tells GPU memory that got past the probes from memory that they are not meant to count."""

from watchdogd.base.units import GIB, MIB
from watchdogd.host.memory import device_bytes
from watchdogd.host.model import GpuUse

# A context with its modules and its kernels' local memory takes from 0.3 GiB to about 2 GiB.
CONTEXT_ALLOWANCE_BYTES = 4 * GIB
# A program of the driver's own, such as the MPS server, has a little memory and makes no probed call.
UNSEEN_ALLOWANCE_BYTES = 512 * MIB


def missed_bytes(gpu: GpuUse) -> int:
    """Return what NVML shows beyond the ledger if only unseen allocator calls explain it, and otherwise 0.

    The result is valid only for a compute process that has been probed since its start.
    """
    account = gpu.account
    # The ledger does not know how much the driver keeps for these.
    if account.arrays or account.graph_nodes or account.pool_peak or account.lost:
        return 0
    if account.id:
        contexts = max(account.contexts, len(gpu.devices))
        # Captured graphs and compiled kernels grow with a job, but stay well below what it allocates.
        allowance = max(contexts * CONTEXT_ALLOWANCE_BYTES, device_bytes(account))
    else:
        allowance = UNSEEN_ALLOWANCE_BYTES
    return gpu.other_bytes if gpu.other_bytes > allowance else 0
