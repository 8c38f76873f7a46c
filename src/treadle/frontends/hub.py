"""Models on the Hugging Face Hub, named as `hf://[TYPE/]ORG/REPO[@REVISION]/FILE`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

from treadle.errors import ModelError
from treadle.frozen import frozen

PREFIX = "hf://"

_TYPE = "(?:(?P<type>model|dataset|space|kernel|bucket)s/)?+"
_NAME = "(?P<name>[^/@]+/[^/@]+)"
#: Only the Hub's own references have slashes that are not escaped.
_REVISION = r"(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"
_URI = re.compile(rf"{PREFIX}{_TYPE}{_NAME}(?:@{_REVISION})?(?:/(?P<path>.*))?")
_URL = re.compile(
    rf"https://(?:huggingface|hf)\.co/{_TYPE}{_NAME}/(?:blob|raw|resolve)/{_REVISION}/"
    r"(?P<path>[^?#]+)(?:[?#].*)?"
)


@frozen
class Location:
    #: As the user wrote it.
    address: str
    type: str
    repository: str
    revision: str | None
    #: Empty for the whole repository.
    path: str

    @property
    def _keywords(self) -> dict[str, str | None]:
        return {"repo_type": self.type, "revision": self.revision}

    def download(self, path: str) -> Path:
        """Into the Hub's cache, unless it is there."""
        return _request(
            self, path, lambda hub: hub.hf_hub_download(self.repository, path, **self._keywords)
        )

    def download_folder(self, patterns: Sequence[str]) -> Path:
        """Those of the repository's files that match, all from one revision."""
        keywords = {**self._keywords, "allow_patterns": list(patterns)}
        return _request(
            self, "the model", lambda hub: hub.snapshot_download(self.repository, **keywords)
        )

    def is_downloaded(self, path: str) -> bool:
        with suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            found = try_to_load_from_cache(
                self.repository, path, revision=self.revision, repo_type=self.type
            )
            return isinstance(found, str)
        return False


def parse(address: str) -> Location | None:
    """One of the Hub's URIs, or the web address of one of its files."""
    if not (found := _URI.fullmatch(address) or _URL.fullmatch(address)):
        return None
    path = (found["path"] or "").removesuffix("/")
    path = unquote(path) if found.re is _URL else path
    if not {"", ".", ".."}.isdisjoint(f"{found['name']}/{path}".removesuffix("/").split("/")):
        return None
    revision = found["revision"] and unquote(found["revision"])
    return Location(address, found["type"] or "model", found["name"], revision, path)


def locate(address: str) -> Location:
    """Of one file."""
    if not (location := parse(address)) or not location.path:
        raise _bad_address(address)
    return location


def _request(location: Location, what: str, ask: Callable[[ModuleType], str]) -> Path:
    address = location.address
    if location.type == "bucket":
        raise ModelError(
            f"cannot fetch {address}: a bucket has no revisions, so its files are not cached",
            "Copy the file with `hf buckets cp`, and give its path.",
        )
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
        cause, remedy = _explain(error, location, what)
        raise ModelError(f"cannot fetch {address}: {cause}", remedy) from error


def _explain(error: Exception, location: Location, path: str) -> tuple[str, str]:
    from huggingface_hub import errors

    repository, kind = location.repository, "" if location.type == "model" else f"{location.type}s/"
    page, revision = f"https://huggingface.co/{kind}{repository}/tree", location.revision or "main"
    match error:
        case errors.LocalEntryNotFoundError() if isinstance(error.__cause__, errors.HfHubHTTPError):
            return _explain(error.__cause__, location, path)
        case errors.LocalEntryNotFoundError() | ConnectionError():
            return (
                f"the Hub cannot be reached, and {path} has not been downloaded before",
                "Check the network and HF_HUB_OFFLINE, or give the path of a local file.",
            )
        case errors.EntryNotFoundError():
            return (
                f"the repository {repository} has no file {path}",
                f"Its files are listed at {page}/{quote(revision, safe='')}",
            )
        case errors.RevisionNotFoundError():
            return (
                f"the repository {repository} has no revision {revision}",
                f"Name a branch, a tag or a commit from {page}/main",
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
