"""First on the PYTHONPATH of a job under `gpu-watchdogd exec`. Every Python runs this, back to 2.7."""

import os
import sys

_own = sys.modules.pop(__name__)  # Held, since Python 2 clears a module that nobody refers to.
_folder = os.path.dirname(os.path.abspath(__file__))
_boot = __import__("_worker_shim_boot") if sys.hexversion >= 0x03090000 else None
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _folder]
try:
    __import__(__name__)  # The one that this hides, if there is one.
except ImportError as _error:
    if not str(_error).rstrip("'").endswith(__name__):
        raise
finally:
    sys.modules.setdefault(__name__, _own)
    if _boot:
        _boot.arm_unless_helper()
