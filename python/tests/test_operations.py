"""The operations against plain PyTorch in f64."""

import copy
import random
import unittest
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

import gcnn.torch as fused

GATES = {
    "glu": lambda z: functional.glu(z, -1),
    "gtu": lambda z: z.chunk(2, -1)[0].tanh() * z.chunk(2, -1)[1].sigmoid(),
    "bilinear": lambda z: torch.mul(*z.chunk(2, -1)),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "linear": lambda z: z,
}


def causal(x, weight, bias):
    return functional.conv1d(functional.pad(x.mT, (weight.shape[2] - 1, 0)), weight, bias).mT


def running_mean(value, rate, state=0):
    memories = []
    for time in range(value.shape[1]):
        state = state + rate[:, time].sigmoid() * (value[:, time] - state)
        memories.append(state)
    return torch.stack(memories, 1)


def block_by_hand(block, x, weight, bias, output_weight, output_bias):
    value, rate, *gate = causal(x, weight, bias).split(block.output.in_features, -1)
    y = GATES[block.gate](torch.cat([running_mean(value, rate), *gate], -1))
    return x + functional.linear(y, output_weight, output_bias)


def each_alone(function, x, bounds):
    return torch.cat([function(x[:, start:end]) for start, end in pairwise(bounds) if end > start], 1)


def lively(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return module


def with_parameters(module):
    """The module as a function of its input and its parameters."""
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *values, extra=(): torch.func.functional_call(
        module, dict(zip(names, values, strict=True)), (x, *extra)
    )


class Operations(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.random = random.Random(0)
        fused.set_precision("f32")
        self.addCleanup(fused.set_precision, "auto")

    def sizes(self, *limits):
        return [self.random.randint(1, limit) for limit in limits]

    def assert_follows(self, ours, reference, *inputs, tolerance=2e-5):
        """Compares the result, and each input's gradient for a random gradient of the result."""
        single = [tensor.detach().requires_grad_() for tensor in inputs]
        double = [tensor.detach().double().requires_grad_() for tensor in inputs]
        found, expected = ours(*single), reference(*double)
        gradient = torch.randn_like(expected)
        founds = [found, *torch.autograd.grad(found, single, gradient.to(found.dtype))]
        expecteds = [expected, *torch.autograd.grad(expected, double, gradient, materialize_grads=True)]
        for index, (found, expected) in enumerate(zip(founds, expecteds, strict=True)):
            self.assertEqual(found.shape, expected.shape)
            error = (found - expected).norm() / expected.norm().clamp(min=1e-9)
            self.assertLess(error.item(), tolerance, f"result {index} of {[list(each.shape) for each in inputs]}")

    def test_convolutions_of_any_shape_and_gate(self):
        for gate in list(GATES) * 4:
            batch, time, inputs, outputs, taps = self.sizes(3, 90, 150, 150, 7)
            layer = fused.GatedConv(inputs, outputs, taps, gate=gate, bias=time % 3 > 0)
            self.assert_follows(
                lambda x, weight, bias=None, gate=gate: fused.gated_conv(x, weight, bias, gate=gate),
                lambda x, weight, bias=None, gate=gate: GATES[gate](causal(x, weight, bias)),
                torch.randn(batch, inputs, time).mT,
                *layer.parameters(),
            )

    def test_packed_sequences_never_see_each_other(self):
        bounds = [0, 1, 1, 40, 42, 100]
        x, extra = torch.randn(1, 100, 20), (torch.tensor(bounds),)
        layer, block = fused.GatedConv(20, 9, 4), lively(fused.RememberingBlock(20, 3, 17))
        for module, reference in [
            (layer, lambda x, *weights: GATES["glu"](causal(x, *weights))),
            (block, lambda x, *weights: block_by_hand(block, x, *weights)),
        ]:
            self.assert_follows(
                lambda *inputs, module=module: with_parameters(module)(*inputs, extra=extra),
                lambda x, *weights, reference=reference: each_alone(lambda own: reference(own, *weights), x, bounds),
                x,
                *module.parameters(),
            )

    def test_scans_from_a_state_and_blocks(self):
        for gate in GATES:
            batch, time, width, taps, inner = self.sizes(3, 150, 70, 4, 70)
            x = torch.randn(batch, time, width)
            self.assert_follows(fused.scan, running_mean, x, 3 * torch.randn_like(x), torch.randn(batch, width))
            block = lively(fused.RememberingBlock(width, taps, inner, gate=gate))
            self.assert_follows(
                with_parameters(block), lambda *all, b=block: block_by_hand(b, *all), x, *block.parameters()
            )

    def test_whole_packets_are_used_in_place_by_several_threads(self):
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(3)
        x, block = torch.randn(1, 70, 64), lively(fused.RememberingBlock(64, 2, 560))
        self.assert_follows(with_parameters(block), lambda *all: block_by_hand(block, *all), x, *block.parameters())
        layer = fused.GatedConv(64, 32, 4)
        self.assert_follows(fused.gated_conv, lambda *all: GATES["glu"](causal(*all)), x, *layer.parameters())

    def test_a_block_goes_on_from_its_state(self):
        block, x = lively(fused.RememberingBlock(12, 3)), torch.randn(2, 9, 12)
        state, pieces = None, []
        for piece in x.split([1, 5, 3], 1):
            y, state = block.advance(piece, state)
            pieces.append(y)
        torch.testing.assert_close(torch.cat(pieces, 1), block(x))

    def test_linear_cross_entropy_with_each_reduction(self):
        for reduction in ["mean", "sum", "none"] * 3:
            batch, time, width, words = self.sizes(3, 200, 100, 5000)
            target = torch.randint(words, (batch, time + 1)).index_fill(1, torch.tensor([0]), -7)
            options = {"reduction": reduction, "ignore_index": -7}
            self.assert_follows(
                lambda x, w, b=None, t=target, o=options: fused.linear_cross_entropy(x, w, t, b, **o),
                lambda x, w, b=None, t=target, o=options: functional.cross_entropy(
                    functional.linear(x, w, b).mT, t, **o
                ),
                torch.randn(batch, time + 1, width),
                *lively(nn.Linear(width, words, bias=time % 2 > 0)).parameters(),
            )

    def test_the_adaptive_softmax_is_pytorchs(self):
        for cutoffs, factor, is_biased in [([5], 4.0, False), ([40, 41, 200], 2.0, True), ([100, 299], 1.5, False)]:
            ours = fused.AdaptiveSoftmax(50, 300, cutoffs, factor, is_biased)
            theirs = nn.AdaptiveLogSoftmaxWithLoss(50, 300, cutoffs, factor, is_biased, dtype=torch.float64)
            theirs.load_state_dict(ours.state_dict())
            extra = (torch.randint(299, (70,)),)
            for pick in [lambda both: both.loss, lambda both: both.output, lambda both: both.loss + both.output]:
                functions = [
                    lambda *inputs, m=module, p=pick, e=extra: p(with_parameters(m)(*inputs, extra=e))
                    for module in (ours, theirs)
                ]
                self.assert_follows(*functions, torch.randn(70, 50), *ours.parameters())
        x, target = torch.randn(3, 50), torch.tensor([7, -100, 250])
        output, loss = ours(x, target)
        expected = theirs(x[::2].double(), target[::2])
        torch.testing.assert_close((output[::2], loss), tuple(expected), check_dtype=False)
        self.assertEqual((output[1].item(), ours(x[0], target[0]).output.shape), (0, ()))

    def test_the_default_precision_and_halves(self):
        fused.set_precision("auto")
        inputs = [torch.randn(4, 100, 128), *fused.GatedConv(128, 128, 4).parameters()]
        for dtype, tolerance in [(torch.float32, 3e-3), (torch.float16, 0.01), (torch.bfloat16, 0.02)]:
            cast = [tensor.to(dtype) for tensor in inputs]
            self.assert_follows(fused.gated_conv, lambda *all: GATES["glu"](causal(*all)), *cast, tolerance=tolerance)
        with torch.autocast("cpu"):
            y = fused.gated_conv(*inputs)
            loss = fused.linear_cross_entropy(y, inputs[1][:, :, 0], torch.ones(4, 100, dtype=torch.long))
        self.assertEqual((y.dtype, loss.dtype), (torch.bfloat16, torch.float32))
        self.assertEqual(torch.autograd.grad(loss, inputs[1])[0].dtype, torch.float32)

    def test_weights_that_change_in_place_are_read_again_and_gradients_add_up(self):
        layer, x = fused.GatedConv(8, 8, 2, gate="linear", bias=False), torch.randn(1, 5, 8)
        before = layer(x)
        before.sum().backward(retain_graph=True)
        once = layer.weight.grad.clone()
        before.sum().backward()
        torch.testing.assert_close(layer.weight.grad, 2 * once)
        layer.weight.data.mul_(2)
        torch.testing.assert_close(layer(x), 2 * before)

    def test_no_tokens_and_no_targets_give_zero_gradients(self):
        layer, weight = fused.GatedConv(4, 4, 2), torch.randn(9, 4, requires_grad=True)
        self.assertEqual(layer(torch.zeros(2, 0, 4)).shape, (2, 0, 4))
        for tokens in (0, 3):
            loss = fused.linear_cross_entropy(layer(torch.ones(tokens, 4)), weight, torch.full((tokens,), -100))
            self.assertTrue(loss.isnan())
            self.assertFalse(any(gradient.any() for gradient in torch.autograd.grad(loss, [weight, layer.weight])))

    def test_the_operators_are_well_formed(self):
        def random(*shape):
            return torch.randn(shape, requires_grad=True)

        softmax = (random(6, 8), torch.arange(6), [random(4, 8), random(4), random(2, 8), random(5, 2)], "wbpw", -100)
        for operator, arguments in [
            ("convolution", (random(2, 5, 8), random(6, 3, 8), random(6), torch.tensor([0, 3, 10]), "glu", True)),
            ("scan", (random(2, 5, 9), None, "glu")),
            ("summed_loss", softmax),
            ("logprobs", (*softmax, None)),
        ]:
            torch.library.opcheck(getattr(torch.ops.gcnn, operator), arguments)

    def test_a_model_compiles_as_one_graph(self):
        modules = nn.ModuleList([fused.GatedConv(8, 16, 3), lively(fused.RememberingBlock(16))])
        modules += [fused.AdaptiveSoftmax(16, 30, [10]), nn.Linear(16, 30)]

        def loss(modules, x, target):
            x = modules[1](modules[0](x))
            return modules[2](x, target).loss + fused.linear_cross_entropy(
                x, modules[3].weight, target, modules[3].bias
            )

        compiled, twin = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager"), copy.deepcopy(modules)
        for time in (5, 9):
            batch = torch.randn(2, time, 8), torch.randint(30, (2, time))
            loss(modules, *batch).backward()
            compiled(twin, *batch).backward()
        torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (modules, twin)))

    def test_bad_arguments_raise(self):
        layer, x, weight = fused.GatedConv(4, 4, 2), torch.ones(1, 3, 4), torch.ones(9, 4)
        target = torch.ones(1, 3, dtype=torch.long)
        for error, cause, call in [
            (TypeError, "not torch.float64", lambda: layer(x.double())),
            (TypeError, "not list", lambda: layer([1.0])),
            (ValueError, "the weight's 4 inputs", lambda: layer(x.mT)),
            (ValueError, "two devices", lambda: layer(x.to("meta"))),
            (ValueError, "must rise from 0", lambda: layer(x, torch.tensor([0, 4]))),
            (ValueError, "must rise from 0", lambda: layer(x, torch.tensor([0, -1, 3]))),
            (ValueError, "not a gate", lambda: fused.GatedConv(4, 4, 2, gate="swish")),
            (TypeError, "dilation", lambda: fused.GatedConv(4, 4, 2, dilation=2)),
            (ValueError, "1 to 16 taps", lambda: fused.GatedConv(4, 4, 17)(x)),
            (ValueError, "a state is", lambda: fused.scan(x, x, torch.ones(2, 4))),
            (ValueError, "9 is outside", lambda: fused.linear_cross_entropy(x, weight, 9 * target)),
            (TypeError, "class indices", lambda: fused.linear_cross_entropy(x, weight, target.float())),
            (ValueError, "needs targets of", lambda: fused.linear_cross_entropy(x, weight, target[0])),
            (ValueError, r"\[4, 4\] is needed", lambda: fused.linear_cross_entropy(x, weight.T, target)),
            (ValueError, r"\[9\] is needed", lambda: fused.linear_cross_entropy(x, weight, target, torch.ones(8))),
            (ValueError, "not 'max'", lambda: fused.linear_cross_entropy(x, weight, target, reduction="max")),
        ]:
            with self.subTest(cause), self.assertRaisesRegex(error, cause):
                call()
