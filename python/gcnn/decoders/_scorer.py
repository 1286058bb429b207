"""What the decoders' adapters share."""

import json
from pathlib import Path
from typing import Any, TypeVar

from .._arguments import PathLike
from .._model import Model, load
from .._native import WordScorer

SETTINGS_FILE = "adapter.json"
VERSION = 1

AnAdapter = TypeVar("AnAdapter", bound="Adapter")


class Adapter:
    """A model with a scorer of its own, and the settings by which it is saved."""

    def _open(self, lm: Model | PathLike) -> None:
        self.model = lm if isinstance(lm, Model) else load(lm)
        self._scorer = WordScorer(self.model._native)

    def _settings(self) -> dict[str, Any]:
        """Returns the constructor's arguments after the model, in order."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, *self._settings().values())

    def save_to_dir(self, filepath: PathLike) -> None:
        """Writes the model and the settings into a folder, which then works on any machine."""
        self.model.save(filepath)
        settings = json.dumps({"version": VERSION, **self._settings()})
        (Path(filepath) / SETTINGS_FILE).write_text(settings, encoding="utf-8")

    @classmethod
    def load_from_dir(cls: type[AnAdapter], filepath: PathLike, **options: Any) -> AnAdapter:
        """Opens what `save_to_dir` wrote. The `options` are those of `gcnn.load`."""
        settings = json.loads((Path(filepath) / SETTINGS_FILE).read_text(encoding="utf-8"))
        if settings.pop("version", None) != VERSION:
            raise ValueError(f"{filepath} was saved by a later version of gcnn")
        arguments: list[Any] = [load(filepath, **options)]
        return cls(*arguments, **settings)
