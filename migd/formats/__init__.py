"""Parsers and writers: bytes and text in, values out, and back. Nothing here touches the machine."""
