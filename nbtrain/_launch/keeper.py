"""The process that starts a launch's ranks, and sees that none is left behind. It is run by path, and needs no torch.

Its standard input comes from the notebook, which may write "kill" or "detach". If that input ends without "detach",
the notebook has died and the ranks are told to save. Its standard output ends when the ranks have.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

CAUSE = "nbtrain: "  # starts the last line in the log of a run that has failed
_SAVING_SECONDS = 600.0


class _Keeper:
    def __init__(self, folder: Path, size: int, *, is_detached: bool) -> None:
        self._folder, self._is_detached = folder, is_detached
        self._deadline = float("inf")
        self._ranks = [self._start(rank) for rank in range(size)]

    def _start(self, rank: int) -> "subprocess.Popen[bytes]":
        with (self._folder / "printed").open("ab") as printed:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "nbtrain._launch.rank", str(self._folder)],
                env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if rank else printed,
                stderr=printed if self._is_detached else None,
                start_new_session=True,  # so that its group holds its loader's workers
            )

    def listen(self) -> None:
        orders = set()
        for line in sys.stdin:
            orders.add(order := line.strip())
            if order == "kill":
                self._deadline = 0.0
            elif order == "detach":
                return
        if not orders:
            self.terminate()

    def terminate(self, *signal_and_frame: object) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _SAVING_SECONDS)
        for process in self._ranks:
            process.terminate()

    def keep(self) -> None:
        """Until all have ended. Once one has failed, the others would only wait for it."""
        while None in (codes := self._codes()) and not any(codes) and time.monotonic() < self._deadline:
            time.sleep(0.05)
        time.sleep(0.1 * any(codes))
        codes = self._codes()
        for process in self._ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if failure := self._first_failure(codes):
            (self._folder / "failure").write_text(json.dumps(failure))
            with contextlib.suppress(OSError), open((self._folder / "log").read_text(), "a") as log:
                print(f"\n{CAUSE}{failure[1]}", file=log)

    def _codes(self) -> list[int | None]:
        return [process.poll() for process in self._ranks]

    def _first_failure(self, codes: list[int | None]) -> tuple[int, str] | None:
        raised = []
        for rank, code in enumerate(codes):
            with contextlib.suppress(OSError, ValueError):
                moment, words = json.loads((self._folder / f"raised-{rank}").read_text())
                raised.append((moment, rank, f"Rank {rank} raised {words}"))
                continue
            if code and not (self._folder / f"ended-{rank}").exists():
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return rank, f"Rank {rank} {how}."
        return min(raised)[1:] if raised else None


def main(folder: Path, size: int, *, is_detached: bool) -> None:
    if is_detached and os.fork():  # a kernel may end all its descendants when it shuts down
        os._exit(0)
    try:
        keeper = _Keeper(folder, size, is_detached=is_detached)
        signal.signal(signal.SIGTERM, keeper.terminate)
        listening = threading.Thread(target=keeper.listen)
        listening.start()
        keeper.keep()
        os.close(1)
        listening.join()  # the notebook may still be reading the folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), is_detached=sys.argv[3] == "True")
