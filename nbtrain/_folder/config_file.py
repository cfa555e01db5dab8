"""The run's config.json, and the files of the model's own that it names."""

import shutil
from pathlib import Path

from nbtrain._errors import shown
from nbtrain._folder.exporting import Exporter
from nbtrain._notices import Notices
from nbtrain.io._writing import write_file


class ConfigFile:
    def __init__(self, exporter: Exporter, notices: Notices, first_folder: Path) -> None:
        self._exporter, self._notices = exporter, notices
        self._models_folder = first_folder  # where the model may have written files

    def write(self, home: Path) -> None:
        """Each checkpoint holds the settings too, so a failure here must not stop one."""
        path = home / "config.json"
        try:
            if self._models_folder != home:
                self._bring_models_files(home)
            config = self._exporter.config_json()
            if not path.is_file() or path.stat().st_size != len(config) or path.read_bytes() != config:
                write_file(path, lambda file: file.write(config))
        except Exception as error:
            cause = error.__cause__ or error
            self._notices.once(
                f"{shown(path)} could not be written ({getattr(cause, 'strerror', cause)}). Checkpoints still are, and "
                "they hold the settings."
            )

    def _bring_models_files(self, home: Path) -> None:
        source, self._models_folder = self._models_folder, home
        moved = self._exporter.move_named_files(source, home)
        if moved and {path.name for path in source.iterdir()} <= {"config.json", *(path.name for path in moved)}:
            shutil.rmtree(source)
