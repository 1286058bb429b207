"""What is measured: at the paper's sizes, and at a rehearsal's. A case is named by the keys of its JSON records."""

from dataclasses import dataclass
from typing import Any

Case = dict[str, Any]


@dataclass(frozen=True)
class Scale:
    """Everything in which a rehearsal's command lines differ from a real run's. Flags are separated by spaces."""

    rehearsal: bool
    # Filters for the GPU tests, after the family's name: of the suite, and of what runs under the sanitizer.
    tests: str
    sanitized: dict[str, list[str]]
    kernels: dict[str, list[Case]]
    # The groups of kernels that are timed on every tile.
    tiled: list[str]
    kernel_flags: str
    models: dict[str, Case]
    # A step of the default recipe, which the peer lacks. The main job trains the same preset.
    recipe: Case
    # The models that are timed with a tuning table too.
    tuned: list[str]
    shape_flags: str
    timing_flags: str
    # The model that the latency targets are about, a deep one of which only the sentence is timed, and the baseline.
    quick: str
    deep: str
    lstm: str
    latency_models: list[str]
    latency_cases: list[str]
    latency_shape: str
    latency_flags: str
    sweep: str
    training_flags: str
    peer_flags: str
    peer_device: str
    peer_precision: str


def conv(rows: int, width: int) -> Case:
    return {"bench": "kernel", "kernel": "conv", "rows": rows, "inputs": width, "width": width, "taps": 4}


def bottleneck(rows: int, width: int, inner: int, taps: int) -> Case:
    return {"bench": "kernel", "kernel": "bottleneck", "rows": rows, "width": width, "inner": inner, "taps": taps}


def softmax(cluster: str, rows: int, width: int, words: int) -> Case:
    return {"bench": "kernel", "kernel": "softmax", "cluster": cluster, "rows": rows, "width": width, "words": words}


def update(parameters: int) -> Case:
    return {"bench": "kernel", "kernel": "update", "parameters": parameters}


def model(bench: str, preset: str, batch: int, length: int) -> Case:
    return {"bench": bench, "model": preset, "batch": batch, "length": length}


FULL = Scale(
    rehearsal=False,
    tests="",
    sanitized={
        "portable": ["softmax::every_variant", "updates::clipped_with_decay"],
        "hopper": ["softmax::every_variant", "blocks::fused_glu", "convolution::many_tiles", "lstm::every_variant"],
    },
    kernels={
        "conv": [conv(8192, 850)],
        "conv-long": [conv(32_768, 850)],
        "bottleneck": [bottleneck(15_000, 512, inner, 5) for inner in (128, 256)],
        "head": [softmax("head", 8192, 2048, 10_003)],
        "tails": [softmax("tail", 1024, *size) for size in [(512, 10_000), (128, 180_000), (32, 67_735)]],
        "update": [update(229_000_000)],
    },
    tiled=["conv", "bottleneck", "head", "tails"],
    kernel_flags="--repeats 20",
    models={
        "train-14": model("train", "gcnn-14", 32, 1024),
        "train-14-short": model("train", "gcnn-14", 4, 1024),
        "score-8b": model("score", "gcnn-8b", 750, 20),
        "train-14b": model("train", "gcnn-14b", 32, 1024),
        "memory-14": model("train", "gcnn-14", 8, 1024),
    },
    recipe=model("train", "ptb-fast", 96, 21),
    tuned=["score-8b", "train-14"],
    shape_flags="",
    timing_flags="--seconds 1",
    quick="gcnn-8b",
    deep="gcnn-14",
    lstm="lstm-2048",
    latency_models=["gcnn-8b", "gcnn-9", "lstm-2048"],
    latency_cases=["sentence", "throughput", "responsiveness", "token"],
    latency_shape="",
    latency_flags="--seconds 0.3",
    sweep="5,20,80,320,1280",
    training_flags="",
    peer_flags="",
    peer_device="cuda",
    peer_precision="*",
)

TINY = Scale(
    rehearsal=True,
    tests="fixtures::full_scores",
    sanitized={"portable": ["tapes::embedding_alone"], "hopper": ["tapes::embedding_alone"]},
    kernels={
        "conv": [conv(16, 16)],
        "conv-long": [conv(32, 16)],
        "bottleneck": [bottleneck(16, 16, 128, 2)],
        "head": [softmax("head", 16, 16, 40)],
        "tails": [softmax("tail", 16, 8, 50)],
        "update": [update(20_000)],
    },
    tiled=["conv"],
    kernel_flags="--repeats 1",
    models={
        "train-14": model("train", "gcnn-14", 4, 4),
        "train-14-short": model("train", "gcnn-14", 1, 4),
        "score-8b": model("score", "gcnn-8b", 3, 4),
        "train-14b": model("train", "gcnn-14b", 4, 4),
        "memory-14": model("train", "gcnn-14", 2, 4),
    },
    recipe=model("train", "ptb-fast", 2, 4),
    tuned=["score-8b"],
    shape_flags="--vocab-size 64 --embed 16 --layers [(16,2)]",
    timing_flags="--repeats 1 --warmup 0",
    quick="small",
    deep="small",
    lstm="lstm-small",
    latency_models=["small", "lstm-small"],
    latency_cases=["sentence", "token"],
    latency_shape="--vocab-size 64",
    latency_flags="--seconds 0",
    sweep="1,2",
    training_flags="--embed 16 --layers [P(16,2,16)] --steps 2 --batch-tokens 64",
    peer_flags="--threads 1 --seconds 0 --repeats 1",
    peer_device="cpu",
    peer_precision="f32",
)
