"""The state of a training run in one file, which is written atomically and holds no pickle."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np


class CheckpointError(Exception):
    """Names the file and the cause."""


class ResumableAdam(mx.optimizer.Adam):
    """Keeps its moments where a checkpoint can reach them. Gluon's own way is a pickle."""

    def __init__(self, moments: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.moments = dict(moments)

    def create_state(self, index: int, weight: Any) -> Any:
        state = super().create_state(index, weight)
        for name, moment in zip((f"mean{index}", f"variance{index}"), state):
            if name in self.moments:
                moment[:] = self.moments[name].as_in_context(moment.context)
            self.moments[name] = moment
        return state


@dataclass
class Checkpoint:
    settings: dict[str, Any]
    """What a resumed run must have in common with this one."""
    history: list[dict[str, float]] = field(default_factory=list)
    """A record per finished epoch."""
    weights: dict[str, Any] = field(default_factory=dict)
    moments: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {"run": np.array(json.dumps([self.settings, self.history]))}
        for group, values in (("weights", self.weights), ("moments", self.moments)):
            arrays.update({f"{group}/{name}": array.asnumpy() for name, array in values.items()})
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                np.savez(file, **arrays)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path, settings: dict[str, Any]) -> Checkpoint:
        try:
            with np.load(path, allow_pickle=False) as stored:
                checkpoint = cls(*json.loads(stored["run"].item()))
                for key in set(stored) - {"run"}:
                    group, name = key.split("/", 1)
                    getattr(checkpoint, group)[name] = mx.nd.array(stored[key])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CheckpointError(f"cannot resume from {path}: {error}") from None
        for name, value in settings.items():
            if checkpoint.settings.get(name) != value:
                before = checkpoint.settings.get(name)
                raise CheckpointError(f"{path} was trained with {name} {before}, not {value}")
        return checkpoint
