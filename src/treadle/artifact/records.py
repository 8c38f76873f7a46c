"""Tuning records: a JSON file of what was tried for each kernel, and of what is to be used."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from treadle.artifact.files import StrPath, saving
from treadle.artifact.from_json import reader
from treadle.errors import InputError
from treadle.frozen import frozen

FORMAT = "treadle-tuning"
FORMAT_VERSION = 1


@frozen
class Conditions:
    """What the measurements hold for."""

    cpu: str
    vector_bytes: int
    precision: str
    math: str
    threads: int

    def __str__(self) -> str:
        machine = f"{self.cpu} with {8 * self.vector_bytes}-bit vectors"
        return f"{machine}, precision {self.precision}, math {self.math}, threads {self.threads}"


@frozen
class Trial:
    picks: dict[str, str]
    #: Its time over the default's, or else why it has none.
    ratio: float | None
    fault: str = ""


@dataclass
class History:
    """One kernel's. `picks` changes only when the whole program has proved faster with it."""

    picks: dict[str, str] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)


@dataclass
class Records:
    conditions: Conditions
    #: By each kernel's description.
    kernels: dict[str, History] = field(default_factory=dict)

    @property
    def picks(self) -> dict[str, dict[str, str]]:
        return {name: each.picks for name, each in self.kernels.items() if each.picks}

    def save(self, path: StrPath) -> None:
        data = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        with saving(path) as file:
            file.write(json.dumps(data, indent=1).encode() + b"\n")

    @staticmethod
    def open(path: StrPath) -> Records:
        remedy = "Give a file that `treadle tune` wrote."
        try:
            data = json.loads(Path(path).read_bytes())
            if data["format"] != FORMAT:
                raise ValueError
            if data["format_version"] == FORMAT_VERSION:
                kernels = reader(dict[str, History])(data["kernels"])
                return Records(reader(Conditions)(data["conditions"]), kernels)
            cause = f"they have format version {data['format_version']!r}"
            remedy = "Upgrade Treadle, or tune again."
        except OSError as error:
            cause = str(error.strerror)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            cause = "the file is damaged, or holds something else"
        raise InputError(f"cannot read the tuning records {path}: {cause}. {remedy}")
