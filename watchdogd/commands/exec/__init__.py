"""`exec`: running a job under guard. docs/exec.md describes the processes."""
