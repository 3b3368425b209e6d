"""`doctor`: say what works on this host, what does not, and the remedy.

checks.py lists and runs the checks. Those in service.py, gpu.py, kernel.py and host.py only look at the host.
The last two run a private daemon: self_test.py on a simulated GPU, and proof.py on the host's own driver.
"""
