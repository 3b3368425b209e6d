"""Loads and attaches the probes, reads their ledger, and binds the kernel's bpf, perf and ptrace calls."""
