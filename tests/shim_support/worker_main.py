"""The program behind `Worker`: runs each source file named on stdin, and answers with a line of JSON."""

import ast
import json
import os
import sys
import traceback


def run(path, namespace):
    """Run a source file, and return the value of its last statement if that is an expression."""
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    last = ast.Constant(None)
    if isinstance(tree.body[-1], ast.Expr):
        last = tree.body.pop().value
    exec(compile(tree, path, "exec"), namespace)
    expression = ast.fix_missing_locations(ast.Expression(last))
    return eval(compile(expression, path, "eval"), namespace)


def answer(**reply):
    print(json.dumps(reply, default=repr), flush=True)


def fork():
    """Fork. The child answers with its PID and takes the next snippets. The parent answers once the child has ended."""
    child = os.fork()
    if child == 0:
        answer(value=os.getpid())
    else:
        _, status = os.waitpid(child, 0)
        answer(value=os.waitstatus_to_exitcode(status))


def main():
    namespace = {"__name__": "worker"}
    for line in iter(sys.stdin.readline, ""):
        if line == "fork\n":
            fork()
            continue
        try:
            answer(value=run(line.rstrip("\n"), namespace))
        except Exception:
            answer(error=traceback.format_exc())


if __name__ == "__main__":
    main()
