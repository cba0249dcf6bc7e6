"""Reads a text file as an editor saved it."""

import re
from pathlib import Path

from gradbook.terminal import CommandError


def read_text(path: Path) -> str:
    """The text of a file, with Unix line ends. A byte-order mark decides; else UTF-8; else Windows-1252.

    Raises:
        CommandError: if the file cannot be read, is empty, or is not text in one of those.
    """
    from bs4 import UnicodeDammit  # slow to import, and few commands read text

    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", text)) > len(text) // 50:  # scraped text has a few of these
        raise CommandError(f"{path} is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    encoding = decoded.original_encoding or ""
    is_known = encoding.startswith("utf") or (encoding == "windows-1252" and _is_western(data))
    if decoded.contains_replacement_characters or not is_known:
        raise CommandError(f"{path} is damaged UTF-8, or is in another encoding; save it as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text)


def _is_western(data: bytes) -> bool:
    """Whether accents often stand alone. Other scripts, and UTF-8, have runs of bytes above 127."""
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{2,}", data)))
    alone = len(re.findall(rb"[\x80-\xff]", data)) - in_runs
    return in_runs <= 3 * alone + 10
