"""The deployment peer: a GCNN in ONNX Runtime, in 8 bits.

The graphs hold what `quantize_dynamic` and the runtime's optimiser make of a model: weights with a scale for each
output, and activations that are quantised as they come. Convolutions are matrix products, which is the faster form.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .batch import Ids, tail_members
from .work import Work

Floats = NDArray[np.float32]

FUSED = "com.microsoft"
# Without VNNI the runtime's sums saturate on 8-bit weights. These are the 7 bits of `reduce_range`, and run as fast.
LARGEST_WEIGHT = 63
# What each gate applies to its parts, before it multiplies them.
UNITS = {
    "glu": ("", "Sigmoid"),
    "gtu": ("Tanh", "Sigmoid"),
    "bilinear": ("", ""),
    "relu": ("Relu",),
    "tanh": ("Tanh",),
    "linear": ("",),
}


@dataclass(frozen=True)
class Sizes:
    """How much one call takes. Small pieces stay in cache, and large ones cost fewer calls."""

    tokens: int
    rows: int
    words: int


SIZES = {"small": Sizes(500, 128, 2048), "medium": Sizes(2000, 256, 4096), "large": Sizes(4000, 256, 65_536)}


class Graph:
    """Collects nodes and constants, and names their values."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def several(self, operator: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        outputs = [f"node{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.several(operator, list(inputs), 1, **attributes)[0]

    def slice(self, x: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", x, *(self.constant([value]) for value in (start, end, axis)))

    def quantised(self, matrix: Floats) -> tuple[str, str]:
        """The integers of an `[outputs, inputs]` matrix, transposed, and each output's scale."""
        scales = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / LARGEST_WEIGHT
        integers = np.rint(matrix / scales[:, None]).astype(np.int8)
        return self.constant(integers.T), self.constant(scales)

    def linear(self, x: str, operands: dict[str, Floats], id: int) -> str:
        bias = ["", self.constant(operands[f"{id}.bias"])] if f"{id}.bias" in operands else []
        return self.add("DynamicQuantizeMatMul", x, *self.quantised(operands[f"{id}.weight"]), *bias, domain=FUSED)

    def session(self, output: str, threads: int) -> onnxruntime.InferenceSession:
        """It takes floats named `x`."""
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", output)]
        graph = helper.make_graph(self.nodes, "peer", ends[0], ends[1], self.constants)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(FUSED, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Or the threads of a session that has finished would spin on the cores that the next one needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def layers_session(work: Work, operands: dict[str, Floats], threads: int) -> onnxruntime.InferenceSession:
    """From embeddings to the softmax's input, both `[batch, length, channels]`."""
    graph, results = Graph(), ["x"]
    for op in work.ops[1:]:
        x = results[op.input]
        if op.kind == "residual":
            x = graph.add("Add", x, results[op.skip])
            x = x if op.scale == 1 else graph.add("Mul", x, graph.constant(np.float32(op.scale)))
        elif op.kind == "conv":
            (id,) = op.weights
            if (taps := work.matrices[id].taps) > 1:
                padded = graph.add("Pad", x, graph.constant([0, taps - 1, 0, 0, 0, 0]))
                earlier = [graph.slice(padded, 1, tap, tap + 1 - taps) for tap in range(taps - 1)]
                x = graph.add("Concat", *earlier, x, axis=2)
            x, units = graph.linear(x, operands, id), UNITS[op.gate]
            parts = [x] if len(units) == 1 else graph.several("Split", [x], 2, axis=2, num_outputs=2)
            parts = [graph.add(unit, part) if unit else part for unit, part in zip(units, parts, strict=True)]
            x = parts[0] if len(parts) == 1 else graph.add("Mul", *parts)
        results.append(x)
    return graph.session(results[-1], threads)


def projection_session(operands: dict[str, Floats], id: int, threads: int) -> onnxruntime.InferenceSession:
    graph = Graph()
    return graph.session(graph.linear("x", operands, id), threads)


def normaliser_session(operands: dict[str, Floats], id: int, words: int, threads: int) -> onnxruntime.InferenceSession:
    """The log-sum-exp of each row's logits, `words` at a time. `LogSoftmax` is the fastest way to one."""
    graph, matrix, biases = Graph(), operands[f"{id}.weight"], operands.get(f"{id}.bias")
    integers, scale, zero = graph.several("DynamicQuantizeLinear", ["x"], 3)

    def log_sum(logits: str) -> str:
        logprobs = graph.add("LogSoftmax", logits, axis=1)
        return graph.add("Sub", graph.slice(logits, 1, 0, 1), graph.slice(logprobs, 1, 0, 1))

    pieces = []
    for start in range(0, len(matrix), words):
        weights, scales = graph.quantised(matrix[start : start + words])
        bias = [] if biases is None else ["", graph.constant(biases[start : start + words])]
        logits = graph.add("MatMulIntegerToFloat", integers, weights, scale, scales, zero, *bias, domain=FUSED)
        pieces.append(log_sum(logits))
    return graph.session(pieces[0] if len(pieces) == 1 else log_sum(graph.add("Concat", *pieces, axis=1)), threads)


def run(session: onnxruntime.InferenceSession, x: Floats, at_once: int) -> Floats:
    pieces = [session.run(None, {"x": x[start : start + at_once]})[0] for start in range(0, len(x), at_once)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Scorer:
    """Returns each token's log-probability. `operands` have their normalisation folded in."""

    def __init__(self, work: Work, operands: dict[str, Floats], sizes: Sizes, threads: int) -> None:
        self.work, self.operands, self.sizes = work, operands, sizes
        self.layers = layers_session(work, operands, threads)
        projections = [tail.projection for tail in work.tails if tail.projection is not None]
        self.projections = {id: projection_session(operands, id, threads) for id in projections}
        self.normalisers = {id: normaliser_session(operands, id, sizes.words, threads) for id in work.clusters}

    def __call__(self, inputs: Ids, targets: Ids) -> Floats:
        sequences = max(1, self.sizes.tokens // inputs.shape[1])
        hidden = run(self.layers, self.operands["lookup"][inputs], sequences).reshape(targets.size, -1)
        words = targets.ravel()
        entries = words.copy()
        logprobs = np.zeros(len(words), np.float32)
        for index, (tail, members) in enumerate(zip(self.work.tails, tail_members(self.work, targets), strict=True)):
            if len(members):
                entries[members], narrow = self.work.head_words + index, hidden[members]
                if tail.projection is not None:
                    narrow = run(self.projections[tail.projection], narrow, self.sizes.tokens)
                logprobs[members] = self.within(tail.words, narrow, words[members] - tail.start)
        logprobs += self.within(self.work.head, hidden, entries)
        return logprobs

    def within(self, id: int, hidden: Floats, entries: Ids) -> Floats:
        logits: Floats = np.einsum("ij,ij->i", hidden, self.operands[f"{id}.weight"][entries])
        if f"{id}.bias" in self.operands:
            logits += self.operands[f"{id}.bias"][entries]
        return logits - run(self.normalisers[id], hidden, self.sizes.rows)[:, 0]
