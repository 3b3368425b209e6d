"""Watch a job for the lines that leak.

running.py starts watch.py as a confined child. In each process of the job (job.py, member.py) that probes the
allocators (points.py, probes.py), tallies what each line keeps (rules.py), measures the growth (meters.py), and
balances the two (balance_rules.py). pace_rules.py keeps the cost down, and says when it has seen enough.
"""
