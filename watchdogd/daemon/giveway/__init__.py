"""Have other jobs make room for a held call: first by asking them, and last by ending those of lower rank."""
