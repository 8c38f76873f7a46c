"""The saved format, `.trd`, and the compile cache."""

from treadle.artifact.manifest import Manifest
from treadle.artifact.reader import Artifact

__all__ = ["Artifact", "Manifest"]
