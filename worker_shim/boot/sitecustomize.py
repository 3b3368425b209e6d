"""Arms the shim in every Python of a job under `gpu-watchdogd exec`, which puts this folder first on PYTHONPATH.

Every Python runs this file, back to 2.7. It takes its folder off sys.path, and runs the sitecustomize that it hides.
"""

import os
import sys

_this_module = sys.modules.pop(__name__)  # Kept, since Python 2 clears a module that nobody refers to.
_this_folder = os.path.dirname(os.path.abspath(__file__))

_boot = None
if sys.hexversion >= 0x03090000:  # The shim needs Python 3.9.
    _boot = __import__("_worker_shim_boot")

sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _this_folder]
try:
    __import__(__name__)
except ImportError as _error:
    # Python 2's ImportError has no `name`, so only its message tells which module is missing.
    _nothing_was_hidden = str(_error).rstrip("'").endswith(__name__)
    if not _nothing_was_hidden:
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)
    if _boot:
        _boot.arm_unless_helper()
