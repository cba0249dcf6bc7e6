"""Reads a text file as an editor saved it."""

import re
from pathlib import Path

from gradbook.terminal import CommandError


def read_text(path: Path) -> str:
    """The text of a file, with Unix line ends. A byte-order mark decides; else UTF-8; else Windows-1252.

    Raises:
        CommandError: if the file cannot be read, is empty, or is not text.
    """
    from bs4 import UnicodeDammit  # slow to import, and few commands read text

    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > len(text) // 50:  # scraped text has a few of these
        raise CommandError(f"{path} is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return re.sub(r"\r+\n|\r", "\n", text)
