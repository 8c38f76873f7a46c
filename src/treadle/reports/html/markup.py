"""HTML and SVG in which every string is text, unless it was built here."""

from __future__ import annotations

import html
from collections.abc import Iterable


class Markup(str):
    """What needs no more escaping."""


def element(tag: str, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """An attribute's `_` becomes `-`, and one at its end is dropped, as in `class_`."""
    pairs = (
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
    )
    flat = (x for child in children for x in ([child] if isinstance(child, str) else child))
    inner = "".join(x if isinstance(x, Markup) else _escape(x) for x in flat)
    return Markup(f"<{tag}{''.join(pairs)}>{inner}</{tag}>")


def quantity(number: float, unit: str) -> str:
    """With a metric prefix, and three figures."""
    prefixes = ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1), ("m", 1e-3), ("µ", 1e-6)
    number = float(f"{number:.3g}")
    prefix, scale = next((each for each in prefixes if number >= each[1]), prefixes[-1])
    figures, prefix = (f"{number / scale:.3g}", prefix) if number else ("0", "")
    return f"{figures}\N{NO-BREAK SPACE}{prefix}{unit}"


def _attribute(value: str | float) -> str:
    return _escape(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _escape(text: str) -> str:
    return html.escape(text.encode(errors="backslashreplace").decode())
