"""Reads a text file as any editor may have saved it."""

import math
import re
from pathlib import Path

import charset_normalizer

from gradbook.terminal import CommandError

_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x19]|^ï»¿")  # a control character, or damaged UTF-8 with a BOM


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with Unix line ends.

    Raises:
        CommandError: if the file cannot be read, is empty, or is not text.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    encodings = ["utf_8", "utf_16", *(["utf_32", "utf_16_le", "utf_16_be"] if 0 in data else ["cp1252"])]
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    # `matches.best()` misreads short texts, such as "£5" in UTF-8. A misreading has more escapes, or NULs.
    match = min(matches, key=lambda m: len(ascii(str(m))) + 100 * str(m).count("\0"), default=None)
    text = str(match or "")
    strays = len(text) // 50 if match and match.encoding == "utf_8" else 0  # scraped text has a few
    if match is None or len(_NOT_TEXT.findall(text)) > strays:
        raise CommandError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as plain UTF-8")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return re.sub(r"\r+\n|\r", "\n", text)
