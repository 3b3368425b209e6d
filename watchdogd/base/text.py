"""Makes text from untrusted processes safe to show, such as their names, command lines and stacks."""


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, direction overrides and undecodable bytes, except those in `keep`."""
    if text.isprintable():
        return text
    shown = []
    for character in text:
        if character.isprintable() or character in keep:
            shown.append(character)
        else:
            shown.append(character.encode("unicode_escape").decode())
    return "".join(shown)


def decode(data: bytes) -> str:
    """Decode UTF-8, and write any invalid byte as an escape."""
    return data.decode(errors="backslashreplace")
