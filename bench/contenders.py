"""The builds and settings of fmha that a run times."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import fmha

from .workload import Call, Inputs, Workload

Contender = Callable[[Workload, Inputs], Call]

_builds = itertools.count()


def ours(package: ModuleType = fmha, **options: Any) -> Contender:
    """A build of fmha, called with these keyword arguments beside the workload's."""
    return lambda work, x: work.ours(package, x, **options)


def load(folder: str | Path) -> ModuleType:
    """Imports another build, whose package is `folder/fmha`, under a name of its own."""
    source = Path(folder, "fmha", "__init__.py")
    spec = importlib.util.spec_from_file_location(f"fmha_build{next(_builds)}", source)
    if not source.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"{folder} holds no package fmha")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
