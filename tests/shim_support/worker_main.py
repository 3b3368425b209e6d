"""The program behind `Worker`: runs each source file named on stdin, and answers with a line of JSON."""

import ast
import json
import os
import sys
import traceback


def run(path, namespace):
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, path, "exec"), namespace)
    return eval(compile(ast.fix_missing_locations(ast.Expression(last)), path, "eval"), namespace)


def answer(**reply):
    print(json.dumps(reply, default=repr), flush=True)


def main():
    namespace = {"__name__": "worker"}
    for line in iter(sys.stdin.readline, ""):
        if line == "fork\n":
            child = os.fork()
            answer(value=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else os.getpid())
            continue
        try:
            answer(value=run(line.rstrip("\n"), namespace))
        except Exception:
            answer(error=traceback.format_exc())


if __name__ == "__main__":
    main()
