"""Finds a language model's files. They are read only if the compile cache lacks it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from treadle.errors import InputError, ModelError
from treadle.frontends import hub
from treadle.frontends.language.packages import needed
from treadle.frozen import frozen

if TYPE_CHECKING:
    from treadle.frontends.language.checkpoint import Checkpoint
    from treadle.graph.nodes import Model
    from treadle.ir.dtypes import DType

_ZOO = "zoo:"
#: All that is read of a Transformers folder.
_FOLDER_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors"),
    *("model.safetensors.index.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    "adapter_config.json",
)
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


@frozen
class LanguageSource:
    name: str
    #: A folder, the parts of a GGUF file, or nothing for a model of the zoo.
    paths: tuple[Path, ...]
    #: These are as `decoder_model` takes them.
    weights: str | None = None
    cache: DType | None = None
    is_long: bool = False

    @staticmethod
    def find(model: str | os.PathLike[str]) -> LanguageSource:
        """Downloads it, if it is on the Hub."""
        name = os.fspath(model)
        if isinstance(model, str) and name.startswith(_ZOO):
            return LanguageSource(name, ())
        if isinstance(model, str) and (name.startswith(hub.PREFIX) or hub.parse(name)):
            return LanguageSource(name, _fetch(name))
        if not os.path.exists(name):
            remedy = "For a model on the Hugging Face Hub, write hf://OWNER/NAME."
            raise ModelError(f"cannot read {name}: there is no such file or folder", remedy)
        return LanguageSource(name, tuple(map(Path, _parts(name))))

    def fingerprint(self) -> str:
        """Which files they are and when they last changed: hashing would take longer than loading.

        No program can set a file's `ctime`, so one that is rewritten never passes for the old.
        """
        with self.reading():
            files = list(self.paths)
            if files and files[0].is_dir():
                patterns = *_FOLDER_FILES, "*.safetensors"
                files = sorted({path for each in patterns for path in files[0].glob(each)})
            marks = [
                (path.name, x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)
                for path in files
                for x in [path.stat()]
            ]
        return repr((marks if self.paths else self.name, self.weights, self.cache, self.is_long))

    def for_context(self, context: int) -> LanguageSource:
        is_long = 0 < self.checkpoint.description.short_context < context
        return replace(self, is_long=True) if is_long else self

    def initialized_inputs(self) -> frozenset[str]:
        return frozenset()

    def load(self, input_shapes: object = None, binding: object = None) -> Model:
        from treadle.frontends.language.decoder import decoder_model

        if input_shapes:
            raise InputError(f"{self.name} is a language model, whose input shapes are open.")
        checkpoint = self.checkpoint
        with self.reading():
            return decoder_model(checkpoint, self.weights, self.cache, self.is_long)

    def attachments(self) -> dict[str, bytes]:
        described = self.checkpoint.description
        context = (not self.is_long and described.short_context) or described.context
        with self.reading():
            return self.checkpoint.vocabulary().attachments(context)

    def to_onnx(self) -> NoReturn:
        raise ModelError(f"{self.name} is a language model, which has no ONNX form")

    @cached_property
    def checkpoint(self) -> Checkpoint:
        from treadle.frontends.language import folder, gguf_model, random_models

        with self.reading():
            if not self.paths:
                return random_models.random_model(self.name.removeprefix(_ZOO))
            if self.paths[0].is_dir():
                return folder.open_folder(self.paths[0])
            if not all(path.is_file() for path in self.paths):
                raise ModelError("it is not a regular file")
            return gguf_model.open_gguf(self.paths)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Makes an error say which model it is about."""
        try:
            yield
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise ModelError(f"cannot read {self.name}: {cause}") from error
        except ModelError as error:
            raise ModelError(f"cannot read {self.name}: {error}") from error.__cause__


def is_language_model(name: str) -> bool:
    """By its name, or for a folder by what it has."""
    if (remote := hub.parse(name)) and not remote.path:
        return True
    is_named = name.lower().endswith(".gguf") or name.startswith(f"{_ZOO}llama-")
    return is_named or os.path.isfile(os.path.join(name, "config.json"))


def _parts(path: str) -> list[str]:
    """All the files of a split GGUF, from the name of any."""
    if not (found := _PART.fullmatch(path)) or not int(found[2]):
        return [path]
    return [f"{found[1]}-{number + 1:05}-of-{found[2]}.gguf" for number in range(int(found[2]))]


def _fetch(address: str) -> tuple[Path, ...]:
    remote = hub.parse(address)
    if not remote or (remote.path and not remote.path.lower().endswith(".gguf")):
        raise ModelError(
            f"{address} is not the address of a language model on the Hugging Face Hub",
            "Write hf://OWNER/NAME, or hf://OWNER/NAME/FILE.gguf.",
        )
    needed("huggingface_hub")
    if remote.path:
        return tuple(map(remote.download, _parts(remote.path)))
    if not remote.is_downloaded("tokenizer.json"):
        from treadle.frontends.language.folder import check_family

        # Before gigabytes are fetched.
        with LanguageSource(address, ()).reading():
            check_family(remote.download_folder(["config.json"]))
    folder = remote.download_folder(_FOLDER_FILES)
    if not any(folder.glob("*.safetensors")):
        raise ModelError(
            f"cannot read {address}: it has no model.safetensors",
            f"If it has GGUF files, name one, as in {address.removesuffix('/')}/FILE.gguf.",
        )
    return (folder,)
