"""What the daemon and a courier say to each other, on the courier's stdin.

Once the courier has the job's stderr, it sends the PID of that stream's owner, or 0 if it may be written at any time.
The daemon sends one byte that says when to write, followed by the notice. The courier answers TRIED.
"""

AT_ONCE = b"!"
IF_IT_FAILS = b"?"
TRIED = b"tried"

NOTICE_WITHIN_S = 45.0  # the wait to see whether a refused call's retry succeeds, and then the courier's wait to write
FAILURE_WITHIN_S = 600.0  # a job that fails later than this has failed of something else
