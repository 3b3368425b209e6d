"""Blanks the string literals and comments of Python source, for readers other than its owner.

The tokenizer is our own, since `tokenize` knows only the daemon's version of Python. Before 3.12 it ends an f-string at
a nested quote, and so takes a literal for code. It also stops at a notebook's shell commands.
"""

import re

BLANK = '"***"'
_COMMENT = r"(?P<comment>#.*)"
_STRING = r"""(?P<prefix>(?<!\w)(?i:[bfrtu]{1,2}))?(?P<quote>"{3}|'{3}|"|')"""
# IPython's `!command` and `%magic`, alone or assigned. The rest of the line is not Python. A continued expression can
# begin with these signs too, so a string that may outlast the line is never passed over.
_MAGIC = r"""(?:^|(?<==))[ \t]*(?P<magic>[!%](?!.*(?:"{3}|'{3}))(?:\\\n|.)*)"""
# The tokens that matter in code, in a string, and in a field of an f-string.
_IN_CODE = re.compile(f"{_COMMENT}|{_STRING}|{_MAGIC}", re.MULTILINE)
_IN_STRING = re.compile(r"""\\[^{]|\{\{|[{"'\n]""")
_IN_FIELD = re.compile(rf"{_COMMENT}|{_STRING}|[][(){{}}:]")
_PREFIXES_WITH_FIELDS = frozenset(["f", "fr", "rf", "t", "tr", "rt"])


def blanked(source: str) -> str:
    """Replace each string literal and comment with stars, and keep every line's number.

    Pass a file from its start, since a later line may begin inside a string.
    """
    parts = []
    position = 0
    while token := _IN_CODE.search(source, position):
        start = token.start()
        end = token.end()
        if token["quote"]:
            end = _end_of_string(source, token)
            blank = BLANK
        elif token["magic"]:
            start = token.start("magic")
            blank = f"{source[start]}***"
        else:
            blank = "# ***"
        parts.append(source[position:start])
        line_count = source.count("\n", start, end) + 1
        parts.append("\n".join([blank] * line_count))
        position = end
    parts.append(source[position:])
    return "".join(parts)


def _end_of_string(source: str, opening: re.Match[str]) -> int:
    """Find where a string literal ends. One that is never closed ends with its line, or with the file if triple."""
    quote = opening["quote"]
    prefix = opening["prefix"] or ""
    has_fields = prefix.lower() in _PREFIXES_WITH_FIELDS
    position = opening.end()
    while token := _IN_STRING.search(source, position):
        if source.startswith(quote, token.start()):
            return token.start() + len(quote)
        if token[0] == "\n" and len(quote) == 1:
            return token.start()
        position = token.end()
        if token[0] == "{" and has_fields:
            position = _end_of_expression(source, position)
    return len(source)


def _end_of_expression(source: str, position: int) -> int:
    """Skip the expression in an f-string's field. Its format, after a colon, reads like the rest of the string."""
    depth = 0
    while token := _IN_FIELD.search(source, position):
        position = token.end()
        if token["quote"]:
            position = _end_of_string(source, token)
        elif token[0] in ("}", ":") and depth == 0:
            return position
        elif token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
    return len(source)
