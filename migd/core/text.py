"""Text as a terminal can safely show it."""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot forge a log line or drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
