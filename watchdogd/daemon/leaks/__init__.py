"""Watch a job for the lines that leak.

running.py starts watch.py as a confined child. That probes the job's allocators (points.py, probes.py), tallies what
each line keeps (rules.py), measures what each process gains (meters.py), and balances the two (balance_rules.py).
"""
