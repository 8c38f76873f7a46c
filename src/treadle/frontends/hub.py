"""Models on the Hugging Face Hub, named as `hf://ORG/REPO/FILE`."""

from __future__ import annotations

import posixpath
from pathlib import Path

from treadle.errors import ModelError
from treadle.frontends.onnx.files import OnnxFile

PREFIX = "hf://"


def fetch(address: str) -> OnnxFile:
    """Downloads a model and its external data into the Hub's cache, unless they are there."""
    parts = address.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or any(part in ("", ".", "..") for part in parts):
        raise _bad_address(address)
    repository, path = "/".join(parts[:2]), "/".join(parts[2:])
    file = OnnxFile.open(_download(address, repository, path), name=address)
    for location in file.external_locations:
        _download(address, repository, posixpath.join(posixpath.dirname(path), location))
    return file


def _download(address: str, repository: str, path: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise ModelError(
            f"cannot fetch {address}: the huggingface_hub package is not installed",
            "Install it with: pip install huggingface_hub",
        ) from error

    try:
        return Path(hf_hub_download(repository, path))
    except errors.HFValidationError as error:
        raise _bad_address(address) from error
    except Exception as error:  # the client lets its HTTP library's errors through
        cause, remedy = _explain(error, repository, path)
        raise ModelError(f"cannot fetch {address}: {cause}", remedy) from error


def _explain(error: Exception, repository: str, path: str) -> tuple[str, str]:
    from huggingface_hub import errors

    match error:
        case errors.LocalEntryNotFoundError() if isinstance(error.__cause__, errors.HfHubHTTPError):
            return _explain(error.__cause__, repository, path)
        case errors.LocalEntryNotFoundError() | ConnectionError():
            return (
                f"the Hub cannot be reached, and {path} has not been downloaded before",
                "Check the network and HF_HUB_OFFLINE, or give the path of a local file.",
            )
        case errors.EntryNotFoundError():
            return (
                f"the repository {repository} has no file {path}",
                f"Its files are listed at https://huggingface.co/{repository}/tree/main",
            )
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{path} in {repository} does not exist, or is private or gated",
                "Check the name. For a private or gated repository, run: hf auth login",
            )
    return f"the download of {path} failed", str(error)


def _bad_address(address: str) -> ModelError:
    return ModelError(
        f"{address} is not the address of a file on the Hugging Face Hub",
        "Write hf://ORG/REPO/FILE, as in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
    )
