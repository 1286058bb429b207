"""Every form of the peer computes what fairseq and `nn.LSTM` did for the fixtures.

The GPU's forms run here too, with their padding and static tails, on the CPU. Compiled forms run their own branches
uncompiled, and one is traced, because generating code takes many minutes; PEER_TEST_INDUCTOR=1 generates it.
PEER_TEST_DEVICE=cuda tests on a GPU. Run `python -m unittest` in `benches/`.
"""

import argparse
import dataclasses
import json
import os
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from peer.batch import END_OF_SENTENCE, NO_TARGET, static_capacities
from peer.device import open_device
from peer.forms import Form, model_forms
from peer.measure import onnx_scorer
from peer.shapes import PRESETS, Shape, parse_layers
from peer.steps import Generator, Setup, Trainer, scorer
from peer.weights import random_weights

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"
DEVICE = open_device(os.environ.get("PEER_TEST_DEVICE", "cpu"), threads=1)
INDUCTOR = bool(os.environ.get("PEER_TEST_INDUCTOR"))
DECAY = 1e-3
# A token's log-probability; then, relative, a step's loss and its gradient's norm.
TOLERANCES = {"f32": (1e-4, 1e-4, 1e-3), "bf16": (0.1, 2e-3, 6e-2), "f16": (0.03, None, None)}


class Fixture:
    def __init__(self, name):
        folder = FIXTURES / name
        self.name, self.expected = name, json.loads((folder / "expected.json").read_text())
        ids = {line.split()[0]: id for id, line in enumerate((folder / "dict.txt").read_text().splitlines(), 4)}
        if name == "lstm":
            stored = load_file(folder / "weights.safetensors")
            embed, cutoffs, lstm = (self.expected[key] for key in ("embed", "cutoffs", "lstm"))
            self.shape = Shape(len(ids) + 4, embed, tuple(cutoffs), lstm=tuple(lstm))
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
            stored, args = checkpoint["model"], checkpoint.get("args") or checkpoint["cfg"]["model"]
            cutoffs = tuple(map(int, args.adaptive_softmax_cutoff.split(","))) if args.adaptive_softmax_cutoff else ()
            self.shape = Shape(len(ids) + 4, args.decoder_embed_dim, cutoffs, parse_layers(args.decoder_layers))
        self.stored = {name: stored[name] for name in load_file(folder / "gradients.safetensors")}

        lines = (folder / "text.txt").read_text().splitlines()
        self.lines = [[*(ids.get(word, 3) for word in line.split()), END_OF_SENTENCE] for line in lines]
        self.targets = np.full((len(lines), max(map(len, self.lines))), NO_TARGET)
        for row, line in zip(self.targets, self.lines, strict=True):
            row[: len(line)] = line
        self.inputs = inputs_for(self.targets)

    def weights(self):
        return {name.removeprefix("decoder."): weight.to(DEVICE, copy=True) for name, weight in self.stored.items()}

    def forms(self, training):
        """Without a GPU, forms that differ only in capture or tuning are the same, and one stands for them."""
        forms = model_forms(self.shape, 1, gpu=True, training=training)
        if DEVICE.type == "cuda":
            return forms
        forms = [form for form in forms if form.mode not in ("compile+static", "autotune+graph")]
        forms += model_forms(self.shape, 1, gpu=False, training=training)
        # f32 shows the small errors that padding or a spare column could cause.
        return forms + [dataclasses.replace(form, precision="f32") for form in forms if form.mode == "graph"]


def inputs_for(targets):
    return np.concatenate([np.full((len(targets), 1), END_OF_SENTENCE), targets[:, :-1].clip(0)], axis=1)


ADAPTIVE, FULL, LSTM = map(Fixture, ["fairseq/adaptive", "fairseq/full-legacy", "lstm"])


def pretend_compile(function, **options):
    """Takes the branches that the compiler would."""

    def call(*arguments):
        with mock.patch("torch.compiler.is_compiling", lambda: True):
            return function(*arguments)

    return call


def trace_only(function, compile=torch.compile, mode=None, **options):
    return compile(function, backend="eager", **options)


class WaitsForbidden(TorchDispatchMode):
    """Fails on the operations that wait for a GPU or copy from the host, which a CUDA graph cannot hold."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        assert not waits and operation is not torch.ops.aten.lift_fresh.default, operation
        return operation(*args, **(kwargs or {}))


class Models(unittest.TestCase):
    def each_form(self, check, training=False):
        for fixture in (ADAPTIVE, FULL, LSTM):
            for form in fixture.forms(training):
                traced = fixture is ADAPTIVE and form.name == "compile+graph-matmul-bf16"
                compiler = torch.compile if INDUCTOR else trace_only if traced else pretend_compile
                with self.subTest(fixture=fixture.name, form=form), mock.patch("torch.compile", compiler):
                    # A small chunk splits both the rows and the words, unless the whole is to be compiled.
                    check(fixture, Setup(fixture.shape, form, DEVICE, None if form.compiled and form.static else 64))

    def assert_logprobs(self, actual, expected, setup):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[setup.form.precision][0])

    @unittest.skipUnless(DEVICE.type == "cpu", "ONNX Runtime is a peer on the CPU")
    def test_onnx_runtime_scores_as_expected_within_8_bits(self):
        from peer.deployed import SIZES, Sizes

        with mock.patch.dict(SIZES, tiny=Sizes(tokens=200, rows=50, words=16)):
            score = onnx_scorer(ADAPTIVE.shape, ADAPTIVE.weights(), "tiny")
        logprobs = score(ADAPTIVE.inputs, ADAPTIVE.targets.clip(0)).numpy()[ADAPTIVE.targets.ravel() != NO_TARGET]
        expected = np.concatenate(ADAPTIVE.expected["sentence_logprobs"])
        self.assertLess(np.abs(logprobs - expected).mean(), 0.05 * expected.std())

    def test_sentences_score_as_expected(self):
        def check(fixture, setup):
            with mock.patch("peer.steps.TOKENS_PER_THREAD", 600):
                score = scorer(setup, fixture.weights(), fixture.targets.shape)
            logprobs, real = score(fixture.inputs, fixture.targets).numpy(), fixture.targets.ravel() != NO_TARGET
            self.assert_logprobs(logprobs[real], np.concatenate(fixture.expected["sentence_logprobs"]), setup)
            self.assertFalse(logprobs[~real].any())

        self.each_form(check)

    def test_generated_distributions_follow_the_stream(self):
        def check(fixture, setup):
            generator, targets = Generator(setup, fixture.weights()), np.concatenate(fixture.lines)[:40].tolist()
            logprobs = []
            for token, target in zip([END_OF_SENTENCE, *targets], targets, strict=False):
                word, distribution = generator(token)
                self.assertEqual((len(distribution), distribution[word]), (setup.shape.vocab_size, distribution.max()))
                self.assert_logprobs(distribution.logsumexp(0).item(), 0, setup)
                logprobs.append(distribution[target].item())
            self.assert_logprobs(logprobs, fixture.expected["stream_logprobs"][:40], setup)

        self.each_form(check)

    def test_five_updates_go_as_expected(self):
        def check(fixture, setup):
            # PyTorch's fused kernel decays weights differently, so for that one the test does it.
            own_decay = DECAY if setup.form.compiled else 0.0
            trainer = Trainer(setup, fixture.weights(), fixture.targets.shape, dropout=0.0, decay=own_decay)
            weights, velocities = trainer.update.weights, trainer.update.velocities
            # Capturing a graph takes steps of its own.
            initial = [weight.clone() for weight in weights]
            trainer.step(fixture.inputs, fixture.targets)
            torch._foreach_copy_(weights, initial)
            torch._foreach_zero_(velocities)
            _, loss_tolerance, norm_tolerance = TOLERANCES[setup.form.precision]
            for expected in fixture.expected["steps"]:
                decays = torch._foreach_mul(weights, DECAY - own_decay)
                loss, norm = trainer.step(fixture.inputs, fixture.targets).tolist()
                torch._foreach_sub_(weights, decays)
                self.assertAlmostEqual(loss / expected["loss"], 1, delta=loss_tolerance)
                self.assertAlmostEqual(norm / expected["grad_norm"], 1, delta=norm_tolerance)

        self.each_form(check, training=True)

    def test_tails_may_be_empty_or_overflow(self):
        size, shape = (2, 32), ADAPTIVE.shape
        self.assertLess(max(static_capacities(shape, 64)), 64)
        static, fitted = (Setup(shape, Form(mode, "matmul", "f32", True), DEVICE) for mode in ("graph", "eager"))
        scorers = [scorer(setup, ADAPTIVE.weights(), size) for setup in (static, fitted)]
        for word in (50, 5, 200, 7):
            targets = np.full(size, word)
            generator = Generator(fitted, ADAPTIVE.weights())
            expected = [generator(token)[1][word].item() for token in inputs_for(targets)[0].tolist()] * 2
            for score in scorers:
                self.assert_logprobs(score(inputs_for(targets), targets), expected, static)
            trainer = Trainer(fitted, ADAPTIVE.weights(), size, dropout=0.0)
            self.assert_logprobs(-trainer.step(inputs_for(targets), targets)[0], np.mean(expected), static)

    def test_captured_work_never_waits_for_the_device(self):
        def capture(function, device):
            captures.append(function)
            with WaitsForbidden():
                function()
            return function

        captures = []
        with mock.patch("peer.steps.captured", capture):
            for fixture in (ADAPTIVE, FULL, LSTM):
                for operator in ("lstm", "cell") if fixture is LSTM else ("matmul", "conv"):
                    setup = Setup(fixture.shape, Form("graph", operator, "bf16", True), DEVICE)
                    batch = fixture.inputs[:4, :3], fixture.targets[:4, :3]
                    scorer(setup, fixture.weights(), (4, 3))(*batch)
                    Trainer(setup, fixture.weights(), (4, 3)).step(*batch)
                    Generator(setup, fixture.weights())
        self.assertEqual(len(captures), 18)

    def test_dropout_changes_the_loss(self):
        for fixture, operator in [(ADAPTIVE, "matmul"), (LSTM, "lstm")]:
            setup = Setup(fixture.shape, Form("eager", operator, "f32", False), DEVICE)
            torch.manual_seed(0)
            loss, _ = Trainer(setup, fixture.weights(), fixture.targets.shape).step(fixture.inputs, fixture.targets)
            self.assertGreater(loss, fixture.expected["steps"][0]["loss"] + 0.01)

    def test_random_weights_have_the_fixtures_sizes(self):
        for fixture in (ADAPTIVE, FULL, LSTM):
            drawn, stored = random_weights(fixture.shape, DEVICE), fixture.weights()
            sizes = [{name: weight.squeeze().shape for name, weight in each.items()} for each in (drawn, stored)]
            self.assertEqual(*sizes)

    def test_presets_have_the_papers_depth_and_context(self):
        paper = {"8": (8, 25), "14": (14, 47), "9": (9, 28), "8b": (22, 25), "13": (25, 76), "14b": (40, 57)}
        for name, expected in paper.items():
            layers = PRESETS[f"gcnn-{name}"].layers
            self.assertEqual((len(layers), 1 + sum(layer.taps - 1 for layer in layers)), expected)
