import contextlib
import io
import time

from benchmarks.bugs import planted, pretrained, sound
from benchmarks.bugs.kit import false_alarms
from benchmarks.timing import scratch_folder


def main() -> None:
    bugs, misses, alarms = planted.BUGS | pretrained.BUGS, {}, {}
    with scratch_folder(), contextlib.redirect_stdout(io.StringIO()):
        misses = {name: verdict for name, bug in bugs.items() if (verdict := bug.verdict())}
        for cases, steps in ((sound.SOUND, 150), (pretrained.SOUND, 6)):
            alarms |= {name: found for name, build in cases.items() if (found := false_alarms(build, steps))}
        trainer, began = pretrained.classifier(), time.perf_counter()
        trainer.check()
        seconds = time.perf_counter() - began
    print(f"{len(bugs) - len(misses)} of {len(bugs)} bugs are named, of {len({b.kind for b in bugs.values()})} kinds")
    print(f"{len(alarms)} of {len(sound.SOUND) + len(pretrained.SOUND)} sound set-ups get a finding")
    print(f"check() takes {seconds:.0f} s for DistilBERT")
    for name, what in (misses | alarms).items():
        print(f"  {name}: {what}")


main()
