"""The HTML report: gather, optionally redact, and render."""
