"""Models on the Hugging Face Hub, named as `hf://ORG/REPO/FILE`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from treadle.errors import ModelError

PREFIX = "hf://"


def locate(address: str) -> tuple[str, str]:
    """The repository, and the file's path in it."""
    parts = address.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or any(part in ("", ".", "..") for part in parts):
        raise _bad_address(address)
    return "/".join(parts[:2]), "/".join(parts[2:])


def download(address: str, repository: str, path: str) -> Path:
    """Into the Hub's cache, unless it is there."""
    return _request(address, repository, path, lambda hub: hub.hf_hub_download(repository, path))


def download_folder(address: str, repository: str, patterns: Sequence[str]) -> Path:
    """Those of a repository's files that match, all from one revision."""

    def ask(hub: ModuleType) -> str:
        return str(hub.snapshot_download(repository, allow_patterns=list(patterns)))

    return _request(address, repository, "the model", ask)


def is_downloaded(repository: str, path: str) -> bool:
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(repository, path), str)
    return False


def _request(address: str, repository: str, what: str, ask: Callable[[ModuleType], str]) -> Path:
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError as error:
        raise ModelError(
            f"cannot fetch {address}: the huggingface_hub package is not installed",
            "Install it with: pip install huggingface_hub",
        ) from error

    try:
        return Path(ask(huggingface_hub))
    except errors.HFValidationError as error:
        raise _bad_address(address) from error
    except Exception as error:  # the client lets its HTTP library's errors through
        cause, remedy = _explain(error, repository, what)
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
