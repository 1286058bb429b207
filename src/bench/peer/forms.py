"""The ways to run one piece of work. None wins everywhere, so gcnn tries them all and the fastest counts."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from .work import Work

# A longer loop of cells cannot be compiled in reasonable time.
MAX_CELL_STEPS = 32


@dataclass(frozen=True)
class Form:
    """docs/measuring.md describes each mode and operator. A GPU's forms pad their widths for its tensor cores."""

    mode: str
    operator: str
    precision: str
    for_gpu: bool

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


def pytorch_forms(work: Work, gpu: bool, precisions: list[str]) -> list[Form]:
    """Every form worth trying, those that start soonest first."""
    if work.has("lstm"):
        operators = ["lstm"] + ["cell"] * (work.size[1] <= MAX_CELL_STEPS)
    else:
        timed = work.kernel.matrices if work.kernel else range(len(work.matrices))
        operators = ["matmul"] + ["conv"] * any(work.matrices[id].taps > 1 for id in timed)
    kinds = [(operator, precision) for operator in operators for precision in precisions]
    # cuDNN has recurrent kernels for f16 that it lacks for bf16. Training in f16 would need loss scaling.
    if work.has("lstm") and gpu and not work.step and "f16" not in precisions:
        kinds.insert(0, ("lstm", "f16"))

    if not work.kernel:
        on_gpu = ["eager", "graph", "compile+graph", "compile+static", "autotune+graph"]
        modes = on_gpu if gpu else ["eager", "compile", "compile+static"]
    elif work.kernel.name == "update":
        modes, kinds = ["eager", "compile"], [("matmul", "f32")]
    elif work.kernel.name in ("scan", "muon"):
        modes = ["eager", "compile+static"]
    else:
        modes = ["eager", "compile+static", "bare"] if work.kernel.direction == "forward" else ["bare"]
    return [Form(mode, operator, precision, gpu) for mode in modes for operator, precision in kinds]


def onnx_forms(work: Work, gpu: bool) -> list[Form]:
    if gpu or work.step or work.generates or work.kernel or work.has("lstm") or work.has("scan"):
        raise ValueError("this peer only scores batches, on the CPU, with models that have neither a scan nor an LSTM")
    return [Form("onnx", size, "int8", False) for size in ("small", "medium", "large")]


def select(forms: list[Form], patterns: list[str]) -> list[Form]:
    """A pattern is a mode, or a glob for the whole name. By default, bare products count only if nothing else does."""
    if not patterns:
        return [form for form in forms if form.mode != "bare"] or forms
    chosen = [form for form in forms if any(form.mode == each or fnmatchcase(form.name, each) for each in patterns)]
    if not chosen:
        raise ValueError(f"--forms matches none of {', '.join(form.name for form in forms)}")
    return chosen
