"""The large constants at the end of a file, which are read here and never given to the parser."""

from __future__ import annotations

import re

_ENTRY = re.compile(r'("[^"\n]*"|[\w$.-]+)\s*:\s*"0x')
_SECTION = re.compile(r"^\{-#", re.MULTILINE)
#: A blob starts with its alignment.
_ALIGNMENT_DIGITS = 8


class Resources:
    def __init__(self, text: str) -> None:
        section = _SECTION.search(text)
        is_last = section and text[-100:].rstrip().endswith("#-}")
        position = section.start() if section and is_last else len(text)
        #: The text before them.
        self.code, self._text = text[:position], text
        self._spans: dict[str, slice] = {}
        while entry := _ENTRY.search(text, position):
            position = text.find('"', entry.end()) + 1 or len(text)
            self._spans[entry[1].strip('"')] = slice(entry.end() + _ALIGNMENT_DIGITS, position - 1)

    def read(self, name: str) -> bytes | None:
        """None if it is missing, or is not hexadecimal."""
        try:
            return bytes.fromhex(self._text[self._spans[name.strip('"')]])
        except (KeyError, ValueError):
            return None
