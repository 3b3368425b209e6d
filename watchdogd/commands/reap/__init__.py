"""`reap` ends orphans, or with --all every job on some GPUs. It needs no daemon.

It goes in rounds (sweep.py). Each round looks at the host (survey.py), chooses the victims (plan.py) on the target
GPUs (targets.py), ends them, and measures what is still in use (levels.py). report.py holds and prints the result.
"""
