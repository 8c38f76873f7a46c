"""Names that come from a model, as messages show them."""

_MAX_NAME_LENGTH = 200


def printable(name: str | bytes) -> str:
    """A name from a model, made safe to show. Protobuf gives bytes for one that is not UTF-8."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    if len(text) > _MAX_NAME_LENGTH:
        text = f"{text[: _MAX_NAME_LENGTH // 2]}...{text[-_MAX_NAME_LENGTH // 2 :]}"
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
