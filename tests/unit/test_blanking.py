"""Source text for others has no string literal and no comment."""

import argparse
import ast
import difflib
import io
import pydoc
import re
import tokenize
from pathlib import Path

import pytest

from watchdogd.base.blanking import blanked
from watchdogd.evidence.incidents import Incident, Line


@pytest.mark.parametrize(
    "source, shown",
    [
        ('connect("host=db password=SECRET").cuda()', 'connect("***").cuda()'),
        ("get(url, auth=('ana', rb'SECRET'))  # SECRET", 'get(url, auth=("***", "***"))  # ***'),
        (r'f("a\"SECRET", "b\\", x)', 'f("***", "***", x)'),
        ('f("""a\nSECRET " SECRET\nSECRET""", x)', 'f("***"\n"***"\n"***", x)'),
        ('f("a\\\nSECRET", x)', 'f("***"\n"***", x)'),
        ('f(f"{keys["SECRET"]} SECRET", x)', 'f("***", x)'),
        ('f(t"{g("}SECRET", {1: "SECRET"})}{{", x)', 'f("***", x)'),
        ("""f(f"{n:'>{width}} {n:#x} SECRET", 'SECRET')""", 'f("***", "***")'),
        (r'f(rf"\{keys["SECRET"]}", x)', 'f("***", x)'),
        ('f("{", x, "SECRET")', 'f("***", x, "***")'),
        ('x if"SECRET"else y', 'x if"***"else y'),
        ("f('SECRET\ng(x)", 'f("***"\ng(x)'),
        ("!curl -u ana:SECRET it's\n%env KEY=SECRET\nout = !echo SECRET\nf(x)", "!***\n%***\nout = !***\nf(x)"),
        ('(a\n % """x\nSECRET""")', '(a\n % "***"\n"***")'),
    ],
)
def test_every_literal_and_comment_is_blanked(source, shown):
    assert blanked(source) == shown


def test_code_with_neither_is_left_as_it_is():
    source = "if token != key % 2:\n    loss %= model(batch[i:], password=password).mean()\n"
    assert blanked(source) == source


@pytest.mark.parametrize("module", [argparse, ast, difflib, pydoc, tokenize])
def test_blanking_agrees_with_pythons_own_tokenizer_on_what_is_code(module):
    def names(source):
        found = set()
        depth = 0
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            kind = tokenize.tok_name[token.type]
            if kind.endswith("STRING_START"):
                depth += 1
            elif kind.endswith("STRING_END"):
                depth -= 1
            elif kind == "NAME" and not depth:
                found.add((token.start[0], token.string))
        return found

    source = Path(module.__file__).read_text()
    result = blanked(source)
    assert result.count("\n") == source.count("\n")
    code = names(source)
    for number, row in enumerate(result.split("\n"), 1):
        words = re.findall(r"(?<![\w.])[a-zA-Z_]\w*", row)
        assert {(number, word) for word in words} <= code, row


def test_a_line_that_was_never_blanked_has_no_text_for_others():
    line = Line("a.py", 1, "f", "connect('SECRET')")
    incident = Incident(id="1", kind="refused", pid=1, uid=0, time=0, summary="Refused.", line=line)
    assert incident.for_others().story().endswith("| call: a.py:1 in f")
    assert "SECRET" in incident.story()
