"""Finds and compiles a language model, and is quick about it the next time.

Asking the Hub takes longer than loading a small model, and LLVM, which names this processor for the
cache's key, takes a third as much memory. So notes in the cache's folder keep both answers.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.artifact import Artifact, cache
from treadle.artifact.files import StrPath, atomic_file, make_folder
from treadle.errors import ModelError
from treadle.frontends import hub
from treadle.frontends.language.source import LanguageSource
from treadle.system import machine
from treadle.targets import host

if TYPE_CHECKING:
    from treadle.driver.compilation import Progress

_log = logging.getLogger(__name__)
#: After this the Hub is asked again, for a newer revision.
_FRESH_SECONDS = 3600


def find(model: StrPath) -> LanguageSource:
    if not (isinstance(model, str) and model.startswith(hub.PREFIX)):
        return LanguageSource.find(model)
    note = _note(model, *map(os.environ.get, ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")))
    with suppress(OSError, ValueError, TypeError, ModelError):
        asked, fingerprint, *paths = json.loads(note.read_bytes())
        source = LanguageSource(model, tuple(map(Path, paths)))
        if 0 <= time.time() - asked < _FRESH_SECONDS and source.fingerprint() == fingerprint:
            return source
    source = LanguageSource.find(model)
    _write(note, [time.time(), source.fingerprint(), *map(os.path.abspath, source.paths)])
    return source


def compiled(source: LanguageSource, target: str, progress: Progress | None) -> Artifact:
    fingerprint = source.fingerprint()
    processor = sorted(host.features()), machine.data_caches()
    conditions = repr((fingerprint, processor, cache.compiler_fingerprint()))
    note = _note(source.name, source.weights, source.cache, source.is_long, target)
    with suppress(OSError, ValueError, TypeError):
        then, key = json.loads(note.read_bytes())
        if then == conditions and (artifact := cache.get(key)):
            _log.info("Found %r for %s in the cache", source.name, target)
            return artifact

    from treadle.driver.compiler import build
    from treadle.driver.options import Options

    built = build(source, Options(target), progress=progress)
    if source.fingerprint() != fingerprint:
        raise ModelError(f"{source.name} changed while it was being read", "Try again.")
    if target == "cpu":  # Another name may stand for whichever GPU is installed.
        _write(note, [conditions, built.key])
    return built.artifact


def _note(*subject: object) -> Path:
    return cache.folder() / "notes" / hashlib.sha256(ascii(subject).encode()).hexdigest()


def _write(note: Path, contents: list[Any]) -> None:
    with suppress(OSError):
        for folder in (cache.folder(), note.parent):
            make_folder(folder, 0o700)
        with atomic_file(note) as file:
            file.write(json.dumps(contents).encode())
