"""Hides secrets of the usual names and shapes in what a job's owner and root are shown.

Patterns are never complete, so source text for anyone else goes through blanking.py.
"""

import re
from collections.abc import Sequence

MASK = "***"
# A name's last word decides, `value` and `string` aside, which leaves --max-tokens and --tokenizer alone.
_WORD = r"(?:keys?|token|secrets?|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?|cookie)"
_NAME = rf"{_WORD}(?:[-_.]?(?:values?|str(?:ing)?))?"
_ASSIGNED = rf"{_NAME}[\"'\]]* *[=:] *"
_QUOTED = r"""(?:"(?:\\[^\0]|[^"\0])*"?|'(?:\\[^\0]|[^'\0])*'?)+"""  # a triple quote is three in a row
# In each, group 1 stays and the rest goes. \0 parts the words of a command line.
_ANYWHERE = (
    r"(://)[^\s\0]*(?=@)",
    r"(://[^\s\0?]{0,256}\?)[^\s\0\"']+",
    r"(\bbearer )[^\s\0\"']+",
    r"(?<![a-z\d])(hf_(?=[a-z\d]{20})|gh[opusr]_|github_pat_|glpat-|nvapi-|sk-|xox[a-z]-|(?-i:AKIA|eyJ))[\w.-]{16,}",
    rf"({_ASSIGNED}(?:[\w\[\]| ]{{1,32}}= *)?)[bfru]{{0,2}}{_QUOTED}",  # perhaps with a type
    rf"((?:environ\.\w+|getenv)\([\"']\w*{_NAME}[\"'], *){_QUOTED}",
)
_IN_COMMANDS = (
    rf"(\0[\w.+-]*{_NAME} *[=:](?!:) *)[^\0]+",
    rf"(\0-[\w.-]*{_NAME})(?:\0[^\0-][^\0]*)+",  # vLLM's --api-key takes several
    rf"({_ASSIGNED})[^\s\0:,&][^\s\0,&]*",
    rf"( -[\w.-]*{_NAME} +)(?:{_QUOTED}|[^\s\0-][^\s\0]*)",  # within a shell's -c, or a title
)
_SOURCE, _COMMAND = ([re.compile(p, re.IGNORECASE) for p in rules] for rules in (_ANYWHERE, _ANYWHERE + _IN_COMMANDS))


def _masked(text: str, rules: Sequence[re.Pattern[str]]) -> str:
    for rule in rules:
        text = rule.sub(lambda found: found[1] + "\0" * found[0].startswith("\0", len(found[1])) + MASK, text)
    return text


def masked_source(line: str) -> str:
    """Only literals: `token = model(x)` is no secret."""
    return _masked(line, _SOURCE)


def masked_words(argv: Sequence[str]) -> tuple[str, ...]:
    return tuple(_masked("".join(f"\0{word}" for word in argv), _COMMAND).split("\0")[1:])
