"""A file's bytes as text, however an editor saved them."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It begins like UTF-16's mark, so it comes first.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
UNDECODED = "\ufffd"


def decode(data: bytes) -> str:
    """Text with plain newlines. A byte of another encoding becomes UNDECODED, harmless in a comment."""
    text = data.decode(_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files keep their marks, and DOS editors end a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", text).removesuffix("\x1a")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
