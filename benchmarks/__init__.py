"""Measurements, each beside its baseline in one run. docs/benchmarks.md holds the figures."""
