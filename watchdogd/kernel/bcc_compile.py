"""Compiles the probes with BCC. loaders.py runs this with the distribution's Python, and they exchange JSON."""

import json
import sys

if __name__ == "__main__":
    from bcc import BPF

    request = json.load(sys.stdin)
    module = BPF(text=f'#include "bcc.h"\n#include "{request["source"]}.c"\n', cflags=request["flags"])
    bytecode = {name: module.dump_func(name).hex() for name in request["functions"]}
    json.dump(bytecode, sys.stdout)
