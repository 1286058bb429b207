"""The ways to run one piece of work in PyTorch. None wins everywhere, so all are timed and the best one counts."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from .shapes import Shape

# In the order of trying, which is by the time they take to start.
MODES = ("bare", "eager", "graph", "compile", "compile+graph", "compile+static", "autotune+graph", "onnx")
OPERATORS = ("matmul", "lstm", "fused", "conv", "cell", "small", "medium", "large")

# A longer loop of cells cannot be compiled in reasonable time.
MAX_CELL_STEPS = 32


@dataclass(frozen=True)
class Form:
    """
    Modes:
        bare            a library's products alone, without gates or softmax
        eager           operation by operation
        graph           the same, replayed as a CUDA graph
        compile         `torch.compile` on the layers, and on each pass over a chunk of logits
        compile+static  `torch.compile` on the whole model, at fixed tail capacities
        compile+graph   the same, replayed as a CUDA graph
        autotune+graph  the same, compiled with `max-autotune`
        onnx            ONNX Runtime in place of PyTorch, in 8 bits

    Operators:
        conv    cuDNN's or oneDNN's convolution, channels last
        matmul  a matrix product by cuBLAS or oneDNN; a convolution's input is unfolded for it
        lstm    `nn.LSTM`'s kernel: cuDNN or oneDNN
        cell    one product for all inputs, then a product and a cell per step
        fused   an update in one pass
        small, medium, large    how much each call of ONNX Runtime takes
    """

    mode: str
    operator: str
    precision: str
    padded: bool

    @property
    def name(self) -> str:
        return f"{self.mode}-{self.operator}-{self.precision}"

    @property
    def compiled(self) -> bool:
        return self.mode.startswith(("compile", "autotune"))

    @property
    def captured(self) -> bool:
        return self.mode.endswith("graph")

    @property
    def static(self) -> bool:
        """Whether every batch has the same shapes, however its words fall into tails."""
        return self.mode.endswith(("graph", "static"))

    @property
    def rank(self) -> tuple[int, int]:
        return MODES.index(self.mode), OPERATORS.index(self.operator)

    def matches(self, patterns: list[str]) -> bool:
        """A pattern is a mode, or a glob for the whole name. The other peer's forms must be asked for."""
        if self.mode == "onnx":
            patterns = [pattern for pattern in patterns if pattern.startswith("onnx")]
        return any(pattern == self.mode or fnmatchcase(self.name, pattern) for pattern in patterns)


def precisions(gpu: bool) -> list[str]:
    return ["bf16"] if gpu else ["bf16", "f32"]


def model_forms(shape: Shape, length: int, gpu: bool, training: bool) -> list[Form]:
    """Every form worth trying for a model on sequences of `length`."""
    if gpu:
        modes = ["eager", "graph", "compile+graph", "compile+static", "autotune+graph"]
    else:
        modes = ["eager", "compile", "compile+static"]
    operators = ["matmul", "conv"] if shape.layers else ["lstm"] + ["cell"] * (length <= MAX_CELL_STEPS)
    kinds = [(operator, precision) for operator in operators for precision in precisions(gpu)]
    # cuDNN has recurrent kernels for f16 that it lacks for bf16. Training in f16 would need loss scaling.
    if shape.lstm and gpu and not training:
        kinds.insert(0, ("lstm", "f16"))
    return [Form(mode, operator, precision, padded=gpu) for mode in modes for operator, precision in kinds]


def onnx_forms() -> list[Form]:
    return [Form("onnx", size, "int8", padded=False) for size in ("small", "medium", "large")]


def kernel_forms(kernel: str, direction: str | None, gpu: bool) -> list[Form]:
    """Every form worth trying for a kernel. On a GPU all of them are timed inside a CUDA graph."""
    if kernel == "update":
        return [Form(mode, "fused", "f32", padded=False) for mode in ("eager", "compile")]
    kinds = [("bare", "matmul")]
    if kernel == "conv":
        kinds += [("bare", "conv")]
    elif direction == "forward":
        operators = ["matmul", "conv"] if kernel == "bottleneck" else ["matmul"]
        kinds += [(mode, operator) for mode in ("eager", "compile+static") for operator in operators]
    return [Form(mode, operator, precision, padded=gpu) for mode, operator in kinds for precision in precisions(gpu)]
