"""What a GPU machine is asked to do, in order of worth, so that a run cut off at any second has spent its time best.

Each part is one command. In `{A|B}`, A is for a real run and B for a rehearsal, whose peer runs on the CPU.
"""

import re
import shlex
from typing import NamedTuple

TINY = "--vocab-size 64 --embed 16 --batch 2 --length 4 --layers"
GCNN_14 = f"gcnn-14 {{--batch 32 --length 1024|{TINY} [(16,2)]}}"
GCNN_8B = f"gcnn-8b {{--batch 750 --length 20|{TINY} [(16,2)]}}"
RECIPE = f"bench train ptb-fast {{--batch 96 --length 21|{TINY} [R(16,2,16)]}}"
TRAINING = f"bench train {GCNN_14}"
SCORING = f"bench score {GCNN_8B}"
LATENCY = "bench latency {gcnn-8b lstm-2048 --seconds 0.5|tiny lstm-small --vocab-size 64}"
SENTENCE = f"{LATENCY} --cases sentence"
CONV = "bench kernel conv {--rows 8192,32768 --seconds 0.3|--rows 16 --width 16} --pass forward,dgrad,wgrad"
BESIDE = "--beside pytorch --forms {%s|eager-matmul-f32,eager-lstm-f32 --device cpu}"
UNCOMPILED, COMPILED, AUTOTUNED = (BESIDE % forms for forms in ("eager,graph", "compile+graph", "autotune+graph"))
SANITIZED = "{compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no|} TESTS --test-threads 1"


class Part(NamedTuple):
    name: str
    seconds: int
    # It is gcnn's unless it names the TESTS. DATA is Penn Treebank, OUT the results' folder, and SCRATCH is not kept.
    command: str

    def words(self, rehearses: bool) -> list[str]:
        command = re.sub(r"\{([^|]*)\|([^}]*)\}", r"\2" if rehearses else r"\1", self.command)
        return shlex.split(command + " --repeats 1 --warmup 0" * (rehearses and command.startswith("bench")))


PARTS = [
    Part("doctor", 90, "doctor"),
    Part("recipe", 30, f"{RECIPE} --profile"),
    Part("train-14", 40, f"{TRAINING} --profile"),
    Part("score-8b", 30, f"{SCORING} --profile"),
    Part("sentence", 30, SENTENCE),
    Part("peer-recipe", 60, f"{RECIPE} {UNCOMPILED}"),
    Part("peer-train-14", 90, f"{TRAINING} {UNCOMPILED}"),
    Part("peer-score-8b", 60, f"{SCORING} {UNCOMPILED}"),
    Part("peer-sentence", 90, f"{SENTENCE} {UNCOMPILED}"),
    Part("ptb", 120, "train {DATA --preset ptb-fast|--steps 1 --batch-tokens 32 --embed 16} --out SCRATCH/run"),
    Part("tests-hopper", 120, "TESTS --test-threads 4 hopper::{|fixtures::full_scores}"),
    Part("tests-portable", 120, "TESTS --test-threads 4 portable::{|fixtures::full_scores}"),
    Part("compiled-recipe", 240, f"{RECIPE} {COMPILED}"),
    Part("compiled-train-14", 400, f"{TRAINING} {COMPILED}"),
    Part("compiled-score-8b", 240, f"{SCORING} {COMPILED}"),
    Part("compiled-sentence", 300, f"{SENTENCE} {COMPILED}"),
    Part("kernels", 150, "bench kernel {presets --seconds 0.2|update --parameters 20000}"),
    Part("conv-tiles", 120, f"{CONV} --variant auto,all"),
    Part("peer-conv", 90, f"{CONV} --beside pytorch --forms bare {{|--device cpu}}"),
    Part("peer-latency", 400, f"{LATENCY} {{|--cases token --length 1,2}} {UNCOMPILED}"),
    Part("train-14-short", 30, "bench train " + GCNN_14.replace("--batch 32", "--batch 4")),
    Part("memory-14", 30, "bench train " + GCNN_14.replace("--batch 32", "--batch 8")),
    Part("train-14b", 40, TRAINING.replace("gcnn-14", "gcnn-14b")),
    Part("sentence-14", 30, SENTENCE.replace("gcnn-8b", "gcnn-14")),
    Part("portable-train-14", 40, f"{TRAINING} --kernels portable"),
    Part("portable-score-8b", 30, f"{SCORING} --kernels portable"),
    Part("tune-score-8b", 240, f"tune {GCNN_8B} --task score --out OUT/score-8b.json"),
    Part("tuned-score-8b", 30, f"{SCORING} --tuning OUT/score-8b.json"),
    Part("tune-train-14", 400, f"tune {GCNN_14} --task train --out OUT/train-14.json"),
    Part("tuned-train-14", 40, f"{TRAINING} --tuning OUT/train-14.json"),
    Part("autotuned-score-8b", 480, f"{SCORING} {AUTOTUNED}"),
    Part("autotuned-train-14", 560, f"{TRAINING} {AUTOTUNED}"),
    Part("sanitizer-products", 240, f"{SANITIZED} {{::every_variant|hopper::tapes::embedding_alone}}"),
    Part("sanitizer-blocks", 240, f"{SANITIZED} hopper::{{blocks::fused_glu|tapes::embedding_alone}}"),
]
