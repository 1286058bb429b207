"""Models that leave: as PyTorch modules, as ONNX, and as fairseq's checkpoints."""

import argparse
import io
import unittest
import warnings

import numpy as np
import onnxruntime
import torch
from support import FIXTURES, QUICK, command, fixture_lines, imported, new_path, sentences

import gcnn

END = 2
SHAPES = [
    {"layers": "[(16,3)]+[(8,1,0),(8,3,0),(20,1,3)]", "cutoffs": [6, 10]},
    {"layers": "[P(16,3,12),P(24,2)]", "tied": True},
    {"lstm": [12, 16], "cutoffs": [8]},
    *(
        {"layers": "[(8,2)]", "gate": gate, "weight_norm": False}
        for gate in ("gtu", "bilinear", "relu", "tanh", "linear")
    ),
]


def targets_of(lm, line):
    return torch.tensor([[*lm.encode(line), END]])


class Modules(unittest.TestCase):
    def assert_same_scores(self, path, line):
        lm, module = gcnn.load(path, device="cpu", precision="f32"), gcnn.torch.load(path)
        targets, expected = targets_of(lm, line), lm.score([line], oov="unk")[0].token_logprobs
        with torch.no_grad():
            np.testing.assert_allclose(module.score(targets)[0], expected, atol=1e-4)
            after_line = module(targets.roll(1))[0, -1]
        np.testing.assert_allclose(after_line, lm.distribution(lm.start(line)), atol=1e-4)
        self.assertEqual(sum(parameter.numel() for parameter in module.parameters()), lm.parameters)

    def test_every_kind_of_model_has_the_same_scores(self):
        for name in ("adaptive", "full-legacy"):
            self.assert_same_scores(imported(name), " ".join(fixture_lines()[:3]))
        for shape in SHAPES:
            with self.subTest(shape):
                recipe = {"tokenizer": "whitespace", "optimizer": "adamw", "lr": 0.03, "warmup": 0, "steps": 5}
                run = gcnn.train(sentences(100), new_path(), **shape, **recipe, **QUICK)
                self.assert_same_scores(run, " ".join(sentences(5)))

    def test_it_fine_tunes(self):
        module = gcnn.torch.load(imported(), dropout=0.1)
        targets = targets_of(gcnn.load(imported()), " ".join(fixture_lines()))
        before = module.score(targets).mean().item()
        optimizer = torch.optim.Adam(module.train().parameters(), 0.01)
        for _ in range(10):
            optimizer.zero_grad()
            (-module.score(targets).mean()).backward()
            optimizer.step()
        self.assertTrue(all(parameter.grad.any() for parameter in module.parameters()))
        self.assertGreater(module.eval().score(targets).mean().item(), before + 0.3)

    def test_it_exports_to_onnx_for_any_batch(self):
        module, file = gcnn.torch.load(imported()), io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            axes = {"ids": {0: "batch", 1: "time"}}
            torch.onnx.export(
                module, torch.tensor([[2, 5]]), file, input_names=["ids"], dynamic_axes=axes, dynamo=False
            )
        ids = torch.arange(2, 62).reshape(3, 20)
        (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"ids": ids.numpy()})
        np.testing.assert_allclose(found, module(ids).detach(), atol=1e-4)

    def test_pytorch_reads_an_export_as_it_reads_fairseqs_own_file(self):
        out = new_path()
        command("export", imported(), "--to", "fairseq", "--out", out)
        with torch.serialization.safe_globals([argparse.Namespace]):
            exported = torch.load(out / "checkpoint.pt")
        original = torch.load(FIXTURES / "fairseq/adaptive/checkpoint.pt", weights_only=False)
        torch.testing.assert_close(exported["model"], dict(original["model"]), rtol=0, atol=0, check_dtype=False)
        self.assertEqual(exported["args"].adaptive_softmax_cutoff, "41,110")
