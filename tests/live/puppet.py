"""A worker that runs the snippets it is sent. `cuda` is ready to use unless it is started with --no-gpu."""

import ast
import json
import os
import sys

from tests.cuda import Cuda, CudaError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def code_of(call, *arguments):
    """The CUDA result of a call."""
    try:
        call(*arguments)
    except CudaError as error:
        return error.code
    return 0


def serve(names):
    for line in sys.stdin:
        path = json.loads(line)
        try:
            with open(path) as file:
                body = ast.parse(file.read()).body
            last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)
            exec(compile(ast.Module(body, []), path, "exec"), names)
            reply = {"value": eval(compile(ast.Expression(last), path, "eval"), names)}
        except Exception:
            import traceback  # only now, since it is a tenth of a puppet's start

            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply, default=repr), flush=True)


if __name__ == "__main__":
    names = dict(globals())
    exec("import ctypes, signal, subprocess, threading, time", names)
    if "--no-gpu" not in sys.argv:
        names["cuda"] = Cuda()
        names["cuda"].init()
    print(json.dumps({"value": os.getpid()}), flush=True)
    serve(names)
