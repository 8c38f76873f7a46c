"""Remembers where a language model from the Hub lies, since asking takes longer than loading it."""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from treadle.artifact import cache
from treadle.artifact.files import StrPath, atomic_file, make_folder
from treadle.errors import ModelError
from treadle.frontends import hub
from treadle.frontends.language.source import LanguageSource

#: After this the Hub is asked again, for a newer revision.
_FRESH_SECONDS = 3600


def find_language_model(model: StrPath) -> LanguageSource:
    if not (isinstance(model, str) and model.startswith(hub.PREFIX)):
        return LanguageSource.find(model)
    where = [model, *map(os.environ.get, ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE"))]
    note = cache.folder() / "hub" / hashlib.sha256(ascii(where).encode()).hexdigest()
    with suppress(OSError, ValueError, TypeError, ModelError):
        asked, fingerprint, *paths = json.loads(note.read_bytes())
        source = LanguageSource(model, tuple(map(Path, paths)))
        if 0 <= time.time() - asked < _FRESH_SECONDS and source.fingerprint() == fingerprint:
            return source
    source = LanguageSource.find(model)
    contents = [time.time(), source.fingerprint(), *map(os.path.abspath, source.paths)]
    with suppress(OSError):
        for folder in (cache.folder(), note.parent):
            make_folder(folder, 0o700)
        with atomic_file(note) as file:
            file.write(json.dumps(contents).encode())
    return source
