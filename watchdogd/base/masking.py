"""Masks secrets of the usual names and shapes in the command lines and source that a job's owner and root are shown.

Patterns are never complete, so source text for anyone else goes through blanking.py.
"""

import re
from collections.abc import Sequence

MASK = "***"

# A name's last word decides, `value` and `string` aside, which leaves --max-tokens and --tokenizer alone.
_SECRET_WORD = r"(?:keys?|token|secrets?|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?|cookie)"
_NAME = rf"{_SECRET_WORD}(?:[-_.]?(?:values?|str(?:ing)?))?"
_ASSIGNED = rf"{_NAME}[\"'\]]* *[=:] *"
_QUOTED = r"""(?:"(?:\\[^\0]|[^"\0])*"?|'(?:\\[^\0]|[^'\0])*'?)+"""  # a triple quote is three strings in a row

# In each pattern, group 1 is kept and the rest is masked. In a command line, \0 stands before each word.
_PATTERNS_FOR_ANY_TEXT = (
    # https://user:password@host
    r"(://)[^\s\0]*(?=@)",
    # https://host/path?signature=secret
    r"(://[^\s\0?]{0,256}\?)[^\s\0\"']+",
    # Authorization: Bearer secret
    r"(\bbearer )[^\s\0\"']+",
    # Tokens that are known by their prefix: Hugging Face, GitHub, GitLab, NVIDIA, OpenAI, Slack, AWS and JWT.
    r"(?<![a-z\d])(hf_(?=[a-z\d]{20})|gh[opusr]_|github_pat_|glpat-|nvapi-|sk-|xox[a-z]-|(?-i:AKIA|eyJ))[\w.-]{16,}",
    # token = "secret", and token: str = "secret"
    rf"({_ASSIGNED}(?:[\w\[\]| ]{{1,32}}= *)?)[bfru]{{0,2}}{_QUOTED}",
    # getenv("HF_TOKEN", "secret")
    rf"((?:environ\.\w+|getenv)\([\"']\w*{_NAME}[\"'], *){_QUOTED}",
)
_PATTERNS_FOR_COMMANDS = (
    # --token=secret, as a whole word
    rf"(\0[\w.+-]*{_NAME} *[=:](?!:) *)[^\0]+",
    # --api-key secret secret, since vLLM takes several
    rf"(\0-[\w.-]*{_NAME}\0)[^\0-][^\0]*(?:\0[^\0-][^\0]*)*",
    # token=secret, inside a longer word
    rf"({_ASSIGNED})[^\s\0:,&][^\s\0,&]*",
    # --token secret, inside a shell's -c or a process's title
    rf"( -[\w.-]*{_NAME} +)(?:{_QUOTED}|[^\s\0-][^\s\0]*)",
)
_SOURCE_RULES = [re.compile(pattern, re.IGNORECASE) for pattern in _PATTERNS_FOR_ANY_TEXT]
_COMMAND_RULES = _SOURCE_RULES + [re.compile(pattern, re.IGNORECASE) for pattern in _PATTERNS_FOR_COMMANDS]


def masked_source(line: str) -> str:
    """Mask the secrets in a line of source. Only literals are masked, since `token = model(x)` is no secret."""
    return _masked(line, _SOURCE_RULES)


def masked_words(argv: Sequence[str]) -> tuple[str, ...]:
    """Mask the secrets in a command line."""
    line = "".join(f"\0{word}" for word in argv)
    words = _masked(line, _COMMAND_RULES).split("\0")
    return tuple(words[1:])


def _masked(text: str, rules: Sequence[re.Pattern[str]]) -> str:
    for rule in rules:
        text = rule.sub(rf"\1{MASK}", text)
    return text
