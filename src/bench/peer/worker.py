"""Answers gcnn's requests, a line of JSON for a line. gcnn keeps the time limits, and replaces a faulty worker."""

import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.utils import counters

from . import kernels
from .batch import Ids
from .device import open_device, peak_bytes, precisions, release, reset_peak_bytes
from .forms import Form, onnx_forms, pytorch_forms, select
from .steps import Setup, generator, scorer, trainer
from .weights import Weights, fold, receive
from .work import Work

Message = dict[str, Any]
Batch = dict[str, list[list[int]]]


class Worker:
    def __init__(self, library: str, device: str, threads: int) -> None:
        self.library, self.device = library, open_device(device, threads)
        self.idle_bytes = peak_bytes(self.device)
        self.timed: Callable[[Ids, Ids], float] | None = None

    def all_forms(self, work: Work) -> list[Form]:
        gpu = self.device.type == "cuda"
        return onnx_forms(work, gpu) if self.library == "onnx" else pytorch_forms(work, gpu, precisions(self.device))

    def version(self) -> Message:
        return {"version": __import__("onnxruntime" if self.library == "onnx" else "torch").__version__}

    def forms(self, work: Message, patterns: list[str]) -> Message:
        return {"forms": [form.name for form in select(self.all_forms(Work.parse(work)), patterns)]}

    def open(self, work: Message, form: str, check: Batch) -> Message:
        """Builds one form from the weights that follow the request, and returns its results for the `check`."""
        self.timed = None
        release(self.device)
        described = Work.parse(work)
        stored = receive(described, sys.stdin.buffer)
        setup = Setup(described, next(each for each in self.all_forms(described) if each.name == form), self.device)
        inputs, targets = arrays(check)
        if described.kernel or described.step:
            small = dataclasses.replace(described, size=(len(inputs), inputs.shape[1]))
            run = self.build(Setup(small, setup.form, self.device, is_check=True), stored)
        else:
            run = self.build(setup, stored)
        if described.step:
            steps = [run(inputs, targets).tolist() for _ in range(2)]
            results = [value for loss, norm in steps for value in (loss, math.log(norm))]
        elif described.generates:
            results = [run(*pair).item() for pair in zip(inputs.T, targets.T, strict=True)]
        else:
            results = run(inputs, targets).tolist()

        if described.kernel:
            timer = kernels.timer(setup, stored)
            self.timed = lambda inputs, targets: timer()
        else:
            self.timed = timed(self.build(setup, stored) if described.step else run)
        del run, stored
        reset_peak_bytes(self.device)
        return {"results": results}

    def run(self, batch: Batch) -> Message:
        assert self.timed
        graphs = counters["stats"]["unique_graphs"]
        seconds = self.timed(*arrays(batch))
        # A batch with new sizes of tails may need another compilation, which is no part of its time.
        if counters["stats"]["unique_graphs"] != graphs:
            seconds = self.timed(*arrays(batch))
        return {"seconds": seconds, "peak_bytes": max(peak_bytes(self.device) - self.idle_bytes, 0) or None}

    def build(self, setup: Setup, stored: Weights) -> Callable[[Ids, Ids], Tensor]:
        if self.library == "pytorch":
            return (trainer if setup.work.step else generator if setup.work.generates else scorer)(setup, stored)
        # A machine that times only PyTorch need not have ONNX Runtime.
        from .deployed import SIZES, Scorer

        operands = {name: operand.numpy() for name, operand in fold(setup.work, stored, torch.float32).items()}
        score = Scorer(setup.work, operands, SIZES[setup.form.operator], torch.get_num_threads())
        return lambda inputs, targets: torch.from_numpy(score(inputs, targets))


def arrays(batch: Batch) -> tuple[Ids, Ids]:
    return np.array(batch["inputs"], np.int64), np.array(batch["targets"], np.int64)


def timed(run: Callable[[Ids, Ids], Tensor]) -> Callable[[Ids, Ids], float]:
    def call(inputs: Ids, targets: Ids) -> float:
        started = time.perf_counter()
        result = run(inputs, targets)
        seconds = time.perf_counter() - started
        if not math.isfinite(result.numpy().sum()):
            raise ArithmeticError("the result is not finite")
        return seconds

    return call


def main() -> None:
    """The first request holds the arguments of `Worker`, and each later one names one of its methods."""
    replies = os.fdopen(os.dup(1), "w")
    # Whatever the compiler prints must stay out of the replies.
    os.dup2(2, 1)
    worker = None
    for request in map(json.loads, sys.stdin.buffer):
        try:
            if worker is None:
                worker = Worker(**request)
                reply = json.dumps(worker.version())
            else:
                reply = json.dumps(getattr(worker, request.pop("call"))(**request), allow_nan=False)
        except Exception as error:
            reply = json.dumps({"error": (str(error) or type(error).__name__).splitlines()[0]})
        print(reply, file=replies, flush=True)
