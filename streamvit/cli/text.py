"""Text from a file, made safe for a terminal."""


def printable(text: str) -> str:
    """Escape control characters, which could move the cursor or forge a line of a log."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
