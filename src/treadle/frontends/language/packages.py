"""The optional packages that language models need."""

import importlib
from typing import Any

from treadle.errors import ModelError

INSTALL = "Install it with: pip install 'treadle[llm]'"


def needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModelError(
            f"this needs the {module.partition('.')[0]} package, which is not installed",
            INSTALL,
        ) from error
