"""Thin bindings to the kernel: system calls, BPF objects and the probes' layout."""
