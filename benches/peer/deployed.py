"""The deployment peer: a GCNN with an adaptive softmax in ONNX Runtime, in 8 bits.

The graphs hold what `quantize_dynamic` and the runtime's optimiser make of a model: weights with a scale for each
output, and activations that are quantised as they come. Convolutions are matrix products, which is the faster form.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .batch import Ids, tail_members
from .shapes import Shape
from .weights import HEAD, TAIL

Floats = NDArray[np.float32]

FUSED = "com.microsoft"
# Without VNNI the runtime's sums saturate on 8-bit weights. These are the 7 bits of `reduce_range`, and run as fast.
LARGEST_WEIGHT = 63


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

    def linear(self, x: str, operands: dict[str, Floats], name: str) -> str:
        bias = ["", self.constant(operands[f"{name}.bias"])] if f"{name}.bias" in operands else []
        return self.add("DynamicQuantizeMatMul", x, *self.quantised(operands[f"{name}.weight"]), *bias, domain=FUSED)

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


def layers_session(shape: Shape, operands: dict[str, Floats], threads: int) -> onnxruntime.InferenceSession:
    """From embeddings to the softmax's input, both `[batch, length, channels]`."""
    graph = Graph()
    x = graph.linear("x", operands, "fc1")
    inputs = []
    for index, (_, taps, back) in enumerate(shape.layers):
        inputs.append(x)
        if taps > 1:
            padded = graph.add("Pad", x, graph.constant([0, taps - 1, 0, 0, 0, 0]))
            earlier = [graph.slice(padded, 1, tap, tap + 1 - taps) for tap in range(taps - 1)]
            x = graph.add("Concat", *earlier, x, axis=2)
        both = graph.linear(x, operands, f"convolutions.{index}")
        values, gates = graph.several("Split", [both], 2, axis=2, num_outputs=2)
        x = graph.add("Mul", values, graph.add("Sigmoid", gates))
        if back:
            skip = inputs[-back]
            if f"projections.{index}.weight" in operands:
                skip = graph.linear(skip, operands, f"projections.{index}")
            x = graph.add("Mul", graph.add("Add", x, skip), graph.constant(np.float32(math.sqrt(0.5))))
    return graph.session(x, threads)


def projection_session(operands: dict[str, Floats], name: str, threads: int) -> onnxruntime.InferenceSession:
    graph = Graph()
    return graph.session(graph.linear("x", operands, name), threads)


def normaliser_session(matrix: Floats, words: int, threads: int) -> onnxruntime.InferenceSession:
    """The log-sum-exp of each row's logits, `words` at a time. `LogSoftmax` is the fastest way to one."""
    graph = Graph()
    integers, scale, zero = graph.several("DynamicQuantizeLinear", ["x"], 3)

    def log_sum(logits: str) -> str:
        logprobs = graph.add("LogSoftmax", logits, axis=1)
        return graph.add("Sub", graph.slice(logits, 1, 0, 1), graph.slice(logprobs, 1, 0, 1))

    pieces = []
    for start in range(0, len(matrix), words):
        weights, scales = graph.quantised(matrix[start : start + words])
        pieces.append(log_sum(graph.add("MatMulIntegerToFloat", integers, weights, scale, scales, zero, domain=FUSED)))
    return graph.session(pieces[0] if len(pieces) == 1 else log_sum(graph.add("Concat", *pieces, axis=1)), threads)


def run(session: onnxruntime.InferenceSession, x: Floats, at_once: int) -> Floats:
    pieces = [session.run(None, {"x": x[start : start + at_once]})[0] for start in range(0, len(x), at_once)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Scorer:
    """Returns each token's log-probability. `operands` have their normalisation folded in."""

    def __init__(self, shape: Shape, operands: dict[str, Floats], sizes: Sizes, threads: int) -> None:
        if not (shape.layers and shape.cutoffs):
            raise ValueError("the ONNX peer has only GCNNs with an adaptive softmax")
        self.shape = shape
        self.sizes = sizes
        self.embedding = operands["embed_tokens.weight"]
        self.layers = layers_session(shape, operands, threads)
        tails = range(len(shape.tails))
        self.projections = [projection_session(operands, f"{TAIL}.{tail}.0", threads) for tail in tails]
        self.clusters = [operands[f"{name}.weight"] for name in [HEAD, *(f"{TAIL}.{tail}.2" for tail in tails)]]
        self.normalisers = [normaliser_session(matrix, sizes.words, threads) for matrix in self.clusters]

    def __call__(self, inputs: Ids, targets: Ids) -> Floats:
        sequences = max(1, self.sizes.tokens // inputs.shape[1])
        hidden = run(self.layers, self.embedding[inputs], sequences).reshape(targets.size, -1)
        words = targets.ravel()
        entries = words.copy()
        logprobs = np.zeros(len(words), np.float32)
        for tail, members in enumerate(tail_members(self.shape, targets)):
            if len(members):
                entries[members] = self.shape.head_words + tail
                narrow = run(self.projections[tail], hidden[members], self.sizes.tokens)
                logprobs[members] = self.within(tail + 1, narrow, words[members] - self.shape.cutoffs[tail])
        logprobs += self.within(0, hidden, entries)
        return logprobs

    def within(self, cluster: int, hidden: Floats, entries: Ids) -> Floats:
        logits: Floats = np.einsum("ij,ij->i", hidden, self.clusters[cluster][entries])
        return logits - run(self.normalisers[cluster], hidden, self.sizes.rows)[:, 0]
