"""Fails if a simulated launch had a shared-memory bank conflict, or if a kind of main loop never ran."""

import json
import sys
from pathlib import Path

PORTABLE_LOOPS = ["_sm80_128x256", "_sm80_128x128", "_sm80_128x64", "_sm80_32x64", "softmax_tail_words_32"]
HOPPER_LOOPS = [
    "_sm90_128x256",
    "_sm90_128x128",
    "_sm90_32x64",
    "_multicast",
    "bottleneck_128",
    "bottleneck_cluster",
    "softmax_wgrad",
    "tail_words_sm90_128",
]
MAIN_LOOPS = PORTABLE_LOOPS + HOPPER_LOOPS


def main(statistics: Path) -> int:
    launches = [json.loads(line) for line in statistics.read_text().splitlines()]
    counted = {launch["kernel"] for launch in launches if launch["shared_wavefronts"] > 0}
    conflicts = {
        launch["kernel"] for launch in launches if launch["shared_wavefronts"] > launch["shared_ideal_wavefronts"]
    }
    problems = [f"{kernel} has bank conflicts" for kernel in sorted(conflicts)]
    problems += [f"no *{loop}* kernel ran" for loop in MAIN_LOOPS if not any(loop in kernel for kernel in counted)]
    print("\n".join(problems) or f"no bank conflicts in the {len(counted)} kernels that use shared memory")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
