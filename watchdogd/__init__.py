"""A watchdog for GPU memory on NVIDIA hosts."""

import os

__version__ = "0.2.0"

NAME = "gpu-watchdogd"
# What the wheel's build adds: compiled objects per architecture, the probe source and the unit.
BUILT_DIR = os.path.join(os.path.dirname(__file__), "_built")
ARCH_DIR = os.path.join(BUILT_DIR, os.uname().machine)
MEMINFO_LIBRARY = os.path.join(ARCH_DIR, "libmeminfo.so")
