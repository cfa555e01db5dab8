"""Whether the process that wrote a state is still there. No lock tells that: mounted drives may not share them."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any


def this_process(folder: Path) -> dict[str, Any]:
    pid = os.getpid()
    return {"host": socket.gethostname(), "place": _place(folder), "pid": pid, "began": _status(pid)[1]}


def is_alive(process: dict[str, Any], folder: Path) -> bool | None:
    """None where that cannot be seen: on another machine, in another container, or in a copy of the folder."""
    if os.name != "posix" or process["place"] != _place(folder) or (pid := int(process["pid"])) < 1:
        return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    state, began = _status(pid)
    return state != "Z" and began in ("", process["began"])


def _place(folder: Path) -> str:
    status, machine = folder.stat(), socket.gethostname()
    with contextlib.suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return f"{machine} {status.st_dev} {status.st_ino}"


def _status(pid: int) -> tuple[str, str]:
    """Its state and its starting time, which tells it from a later process with its number. Only Linux says these."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], fields[19]
    return "", ""
