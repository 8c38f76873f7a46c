"""Names that come from a model, as messages show them."""

from treadle.errors import visible

_MAX_NAME_LENGTH = 200


def printable(name: str | bytes) -> str:
    """A name from a model, made safe to show. Protobuf gives bytes for one that is not UTF-8."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    if len(text) > _MAX_NAME_LENGTH:
        text = f"{text[: _MAX_NAME_LENGTH // 2]}...{text[-_MAX_NAME_LENGTH // 2 :]}"
    return visible(text)
