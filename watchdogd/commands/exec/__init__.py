"""`exec` runs a job as if the user had started it directly, and leaves none of its processes behind.

    gpu-watchdogd exec      supervisor.py: passes on signals, stops and the exit status
    |- gpu-job-witness      supervisor.py: collects the signals that the whole process group got
    `- gpu-job-keeper       keeper.py: in its own session; adopts orphans and ends the tree
       `- COMMAND           job.py: in the supervisor's process group, with its terminal

If the supervisor is killed, the keeper ends the tree. If the keeper is killed, the supervisor does.
"""
