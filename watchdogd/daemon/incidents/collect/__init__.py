"""Collect an incident's stacks, source lines and snapshot."""
