"""Names, command lines and stacks come from untrusted processes, and must stay text wherever they go."""


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, direction overrides and undecodable bytes, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
