"""Find the checkpoint that a path means: in a run folder, or among the runs under an output path."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from nbtrain._errors import CheckpointError, some
from nbtrain.io._format import Saved, read_checkpoint
from nbtrain.io._labels import label_of
from nbtrain.io._ledger import MODEL_FILE, located, read_ledger, run_folder_of
from nbtrain.io._locking import settle
from nbtrain.io._reading import DamagedFile

_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]' if os.name == "nt" else r"[\x00-\x1f/\\]")
_STAMP = r"-(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d|[A-Z][a-z]+-\d\d-\d{4}_\d\d\+\d\d[AP]M)-\w+"  # ours, or Coqui's


def folder_prefix(run_name: str) -> str:
    """`run_name` as the start of one folder's name: it cannot lead out of the output path."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", run_name)


def model_files(folder: Path) -> list[Path]:
    """The files in a folder that have a checkpoint's or best model's name."""
    try:
        return [folder / name for name in os.listdir(folder) if MODEL_FILE.fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def step_of(path: Path) -> int:
    """The step of a model file, from its name or else from its contents."""
    match = MODEL_FILE.fullmatch(path.name)
    return int(match["step"]) if match and match["step"] else label_of(path).step


def rank_of(path: Path) -> tuple[int, bool, int, str]:
    """Later files rank higher. At the same step, a checkpoint is later than a best model."""
    match = MODEL_FILE.fullmatch(path.name)
    variant = int(match["variant"] or 1) if match else 1
    return step_of(path), path.name.startswith("checkpoint"), variant, path.name


def newest_first(folder: Path) -> Iterator[Path]:
    """A folder's model files, the latest step first."""
    ranked = []
    for path in model_files(folder):
        try:
            ranked.append((rank_of(path), path))
        except DamagedFile as error:
            _warn(error)
    yield from (entry[-1] for entry in sorted(ranked, reverse=True))
    if (folder / "model.pt").is_file():  # pythae
        yield folder / "model.pt"


def open_checkpoint(path: str | os.PathLike[str], *, peek: bool = False, mapped: bool = False) -> Saved:
    """Read a file, or the newest whole checkpoint in a run folder."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        settle(run_folder_of(path))
        return read_checkpoint(located(path), peek=peek, mapped=mapped)
    settle(path)
    for candidate in newest_first(path):
        try:
            return read_checkpoint(candidate, peek=peek, mapped=mapped)
        except DamagedFile as error:
            _warn(error)
    if files := model_files(path):
        raise DamagedFile(f"No checkpoint in {path} can be read; damaged: {some(file.name for file in files)}.")
    runs = sorted(child.name for child in path.iterdir() if os.access(child, os.R_OK) and model_files(child))
    hint = f" These folders inside it do: {some(runs)}." if runs else ""
    raise CheckpointError(f"{path} holds no checkpoint_<step> or best_model file.{hint}")


def runs_named(output_path: Path, run_name: str) -> list[Path]:
    """The run folders with this name that hold a model file, the most recently written first."""
    pattern = re.compile(re.escape(folder_prefix(run_name)) + _STAMP)
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for folder in output_path.iterdir():
            if match := pattern.fullmatch(folder.name):
                settle(folder)
                if model_files(folder):
                    found.append((_last_written(folder, match[1]), folder))
    return [folder for _, folder in sorted(found, reverse=True)]


def _last_written(folder: Path, stamp: str) -> int:
    """In nanoseconds, by what the files say: copies and mounted drives change modification times."""
    times = [ledger.chosen if (ledger := read_ledger(folder)) else 0]
    with contextlib.suppress(ValueError, OverflowError):  # all there is for files that do not say
        form = "%Y-%m-%d_%H-%M-%S" if stamp[0].isdigit() else "%B-%d-%Y_%I+%M%p"
        times.append(int(datetime.strptime(stamp, form).timestamp()) * 10**9)
    with contextlib.suppress(CheckpointError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # damage is named if the run is loaded
        times.append((open_checkpoint(folder, peek=True).own or {}).get("written", 0))
    return max(times)


def _warn(error: DamagedFile) -> None:
    warnings.warn(f"Passing over a damaged file: {error}", stacklevel=2)
