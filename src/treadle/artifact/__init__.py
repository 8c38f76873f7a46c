"""The saved format, `.trd`, and the compile cache."""

from treadle.artifact.manifest import Manifest
from treadle.artifact.reader import Artifact
from treadle.artifact.writer import Code, Writer

__all__ = ["Artifact", "Code", "Manifest", "Writer"]
