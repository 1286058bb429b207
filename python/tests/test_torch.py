"""Models that leave: as PyTorch modules, as ONNX, and as fairseq's checkpoints."""

import argparse
import copy
import functools
import io
import shutil
import unittest
import warnings

import numpy as np
import onnxruntime
import torch
from support import FIXTURES, QUICK, command, fixture_lines, imported, new_path, sentences

import gcnn

END = 2
SHAPES = [
    {"layers": "[(16,3)]+[(8,1,0),(8,3,0),(20,1,3)]", "cutoffs": [6, 10], "weight_norm": True},
    {"layers": "[P(16,3,12),P(24,2)]", "tied": True, "weight_norm": True},
    {"layers": "[R(16,2,12),P(16,3),R(24,1)]", "tied": True, "cutoffs": [6, 10]},
    {"layers": "[R(8,3)]", "gate": "tanh", "weight_norm": True},
    {"layers": "[R(8,2)]", "gate": "gtu", "cutoffs": [8]},
    {"lstm": [12, 16], "cutoffs": [8]},
    {"lstm": [12, 16], "tied": True},
    *(
        {"layers": "[(8,2)]", "gate": gate, "weight_norm": False}
        for gate in ("gtu", "bilinear", "relu", "tanh", "linear")
    ),
]
REMEMBERS, LSTM = 2, 6


@functools.cache
def model_of(index):
    shape = {"tied": False, "cutoffs": [], **SHAPES[index]}
    recipe = {"tokenizer": "whitespace", "optimizer": "adamw", "lr": 0.03, "warmup": 0, "steps": 5}
    return gcnn.train(sentences(100), new_path(), **shape, **recipe, **QUICK).path


def targets_of(lm, line):
    return torch.tensor([[*lm.encode(line), END]])


class Modules(unittest.TestCase):
    def setUp(self):
        gcnn.torch.set_precision("f32")
        self.addCleanup(gcnn.torch.set_precision, "auto")

    def assert_same_scores(self, path, line, module=None):
        lm, module = gcnn.load(path, device="cpu", precision="f32"), module or gcnn.torch.load(path)
        targets, expected = targets_of(lm, line), lm.score([line], oov="unk")[0].token_logprobs
        with torch.no_grad():
            np.testing.assert_allclose(module.score(targets)[0], expected, atol=1e-4)
            after_line = module(targets.roll(1))[0, -1]
        np.testing.assert_allclose(after_line, lm.distribution(lm.start(line)), atol=1e-4)
        self.assertEqual(sum(parameter.numel() for parameter in module.parameters()), lm.parameters)

    def test_every_kind_of_model_has_the_same_scores(self):
        for name in ("adaptive", "full-legacy"):
            self.assert_same_scores(imported(name), " ".join(fixture_lines()[:3]))
        for index, shape in enumerate(SHAPES):
            for plain in (True, False):
                with self.subTest(shape, plain=plain):
                    module = gcnn.torch.load(model_of(index), plain=plain)
                    self.assert_same_scores(model_of(index), " ".join(sentences(20)), module)

    def test_a_text_may_be_read_in_parts(self):
        ids = torch.randint(2, 16, (2, 12), generator=torch.Generator().manual_seed(1))
        for index, shape in enumerate(SHAPES):
            module, state, parts = gcnn.torch.load(model_of(index)), None, []
            for part in ids.split([1, 1, 7, 3], 1):
                features, state = module.advance(part, state)
                parts.append(features)
            torch.testing.assert_close(torch.cat(parts, 1), module.features(ids), msg=str(shape))

    def test_a_fine_tuned_model_comes_back(self):
        torch.manual_seed(1)
        for source in (imported(), model_of(REMEMBERS), model_of(LSTM)):
            line = " ".join(fixture_lines() if source == imported() else sentences(20))
            moved = shutil.copytree(source, new_path())
            module = copy.deepcopy(gcnn.torch.load(moved, dropout=0.1))
            shutil.rmtree(moved)
            targets = targets_of(gcnn.load(source), line)
            before = module.score(targets).mean().item()
            optimizer = torch.optim.Adam(module.train().parameters(), 0.01)
            for _ in range(40):
                optimizer.zero_grad()
                (-module.score(targets).mean()).backward()
                optimizer.step()
            self.assertTrue(all(parameter.grad.any() for parameter in module.parameters()))
            self.assertGreater(module.eval().score(targets).mean().item(), before + 0.3)
            gcnn.torch.save(torch.nn.Sequential(module), out := new_path())
            self.assert_same_scores(out, line, module)

    def test_an_unchanged_module_is_saved_as_gcnn_saves_it(self):
        gcnn.torch.save(gcnn.torch.load(imported()).double(), out := new_path())
        for name in ("config.json", "vocabulary.json", "model.safetensors"):
            self.assertEqual((out / name).read_bytes(), (imported() / name).read_bytes(), name)

    def test_a_bad_save_is_refused_and_loses_nothing(self):
        module, out = gcnn.torch.load(imported()), shutil.copytree(model_of(LSTM), new_path())
        before = (out / "model.safetensors").read_bytes()
        self.assertRaisesRegex(ValueError, "already holds", gcnn.torch.save, module, out)
        self.assertRaisesRegex(TypeError, "gcnn.torch.load", gcnn.torch.save, torch.nn.Linear(2, 2), out)
        module = gcnn.torch.load(out)
        module.fc2.bias.data[0] = float("nan")
        self.assertRaisesRegex(ValueError, "fc2.bias holds values that are not finite", gcnn.torch.save, module, out)
        module.fc2.bias.data = torch.zeros(3)
        self.assertRaisesRegex(ValueError, r"fc2.bias with the shape \[3\]", gcnn.torch.save, module, out)
        self.assertEqual((out / "model.safetensors").read_bytes(), before)

    def test_it_exports_to_onnx_for_any_batch(self):
        ids = torch.randint(2, 16, (3, 70), generator=torch.Generator().manual_seed(1))
        for path in (imported(), model_of(REMEMBERS), model_of(LSTM)):
            module, file = gcnn.torch.load(path), io.BytesIO()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                axes = {"ids": {0: "batch", 1: "time"}}
                torch.onnx.export(
                    module, torch.tensor([[2, 5]]), file, input_names=["ids"], dynamic_axes=axes, dynamo=False
                )
            session = onnxruntime.InferenceSession(file.getvalue())
            for some in (ids, ids[:1, :1]):
                np.testing.assert_allclose(
                    session.run(None, {"ids": some.numpy()})[0], module(some).detach(), atol=1e-4
                )

    def test_torch_export_keeps_the_scan_open_to_any_length(self):
        module, ids = gcnn.torch.load(model_of(REMEMBERS + 1)), torch.arange(140).reshape(2, 70) % 13
        program = torch.export.export(module, (ids[:, :5].clone(),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
        torch.testing.assert_close(program.module()(ids), module(ids))

    def test_pytorch_reads_an_export_as_it_reads_fairseqs_own_file(self):
        out = new_path()
        command("export", imported(), "--to", "fairseq", "--out", out)
        with torch.serialization.safe_globals([argparse.Namespace]):
            exported = torch.load(out / "checkpoint.pt")
        original = torch.load(FIXTURES / "fairseq/adaptive/checkpoint.pt", weights_only=False)
        torch.testing.assert_close(exported["model"], dict(original["model"]), rtol=0, atol=0, check_dtype=False)
        self.assertEqual(exported["args"].adaptive_softmax_cutoff, "41,110")
