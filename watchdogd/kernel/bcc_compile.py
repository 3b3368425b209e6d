"""Run by the distribution's Python: compile the probes with BCC and print their bytecode."""

import json
import sys

if __name__ == "__main__":
    from bcc import BPF

    request = json.load(sys.stdin)
    module = BPF(text=f'#include "bcc.h"\n#include "{request["source"]}.c"\n', cflags=request["flags"])
    json.dump({name: module.dump_func(name).hex() for name in request["functions"]}, sys.stdout)
