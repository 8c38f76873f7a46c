"""Names the files that people give by mistake for an ONNX model or its data."""

from __future__ import annotations

_EXPORT = "Export the model with torch.onnx.export, and give the .onnx file."
HEAD_BYTES = 512


def is_lfs_pointer(data: memoryview) -> bool:
    return bytes(data[:HEAD_BYTES]).startswith(b"version https://git-lfs")


def identify(data: memoryview) -> tuple[str, str] | None:
    """What the file is, and the remedy, if it is of a known kind other than ONNX."""
    head = bytes(data[:HEAD_BYTES])
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if is_lfs_pointer(data):
        return "a Git LFS pointer", "Fetch the real file with: git lfs pull"
    if text.startswith((b"<!doctype html", b"<html")):
        return "an HTML page", "Download the raw file, and not the page that shows it."
    if head.startswith(b"PK\x03\x04"):
        return _identify_zip(data)
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "a PyTorch checkpoint or another Python pickle", _EXPORT
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors file, which holds weights but no graph", _EXPORT
    if head.startswith(b"GGUF"):
        return "a GGUF file", "Run it with `treadle generate` or treadle.LanguageModel."
    if head.startswith(b"\x1f\x8b"):
        return "a gzip archive", "Unpack it, and give the .onnx file."
    return None


def _identify_zip(data: memoryview) -> tuple[str, str]:
    # A zip file lists its members at its end, and names the first one at its start.
    names = bytes(data[:HEAD_BYTES]) + bytes(data[-65536:])
    if b"data.pkl" in names:
        return "a PyTorch checkpoint", _EXPORT
    if b"manifest.json" in names:
        return "a compiled Treadle artifact", "Run it with `treadle run` or treadle.load."
    return "a zip archive", "Unpack it, and give the .onnx file."
