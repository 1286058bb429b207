"""Every form of the peer agrees with gcnn, which `bench --beside` checks before it times anything.

The GPU's forms run here too, with their padding and static tails, on the CPU. Compiled forms run their own branches
uncompiled, because generating code takes many minutes.
"""

import json
import os
import subprocess
import sys
import unittest

from support import COMMAND, new_path

ONCE = "--repeats 1 --warmup 0 --threads 1 --device cpu --precision f32"
SHAPE = "--vocab-size 90 --embed 20"
BATCH = "--batch 3 --length 37"
MODELS = [
    "--layers [(18,3)]+[(9,1,0),(9,2,0),(36,1,3)] --cutoffs 10,40",
    "--layers [R(20,2,7),P(20,3,5)] --tied --cutoffs 10,40",
    "--layers [(18,2)]*2 --gate relu --cutoffs none",
    "--lstm 17,19 --cutoffs 10",
]
# What runs in the peer's process before its program, whose folder is the first argument.
PRELUDE = """
import runpy, sys, torch
from torch.utils._python_dispatch import TorchDispatchMode
sys.path.insert(0, sys.argv[1])
from gcnn_peer import forms, layers, steps, update, worker
torch.compile = lambda function, **options: function
worker.precisions = lambda device: ["f32"]
"""
AS_ON_A_GPU = """
worker.pytorch_forms = lambda work, gpu, precisions: [
    form for form in forms.pytorch_forms(work, True, precisions) if form.precision == "f32"
]
class WaitsForbidden(TorchDispatchMode):
    # A CUDA graph cannot hold what waits for the device or copies from the host.
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        assert not waits and operation is not torch.ops.aten.lift_fresh.default, str(operation)
        return operation(*args, **(kwargs or {}))
def capture(function, device):
    with WaitsForbidden():
        function()
    return function
steps.captured = capture
"""


def bench(arguments, change=""):
    python = new_path()
    python.write_text(f"#!{sys.executable}{PRELUDE}{change}\nrunpy.run_path(sys.argv[1], run_name='__main__')\n")
    python.chmod(0o755)
    command = [COMMAND, "bench", *arguments.split(), *ONCE.split(), "--json"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GCNN_PYTHON": str(python)})


@unittest.skipIf(sys.platform == "win32", "the tests put a script in Python's place")
class Peer(unittest.TestCase):
    def agreeing(self, arguments, change=""):
        """Returns the peers' records."""
        done = bench(arguments, change)
        self.assertEqual(done.returncode, 0, done.stderr)
        peers = [record for record in map(json.loads, done.stdout.splitlines()) if record["implementation"] != "gcnn"]
        self.assertTrue(peers)
        self.assertEqual([form for peer in peers for form in peer["forms"] if form["failure"]], [])
        return peers

    def test_every_kind_of_model_trains_scores_and_generates_alike(self):
        optimizers = ["nesterov", "muon", "adamw", "muon"]
        folders = []
        for index, (model, optimizer) in enumerate(zip(MODELS, optimizers, strict=True)):
            with self.subTest(model=model):
                training = f"train {SHAPE} {model} {BATCH} --optimizer {optimizer} --beside pytorch"
                self.agreeing(training, AS_ON_A_GPU if index != 2 else "")
            folders.append(new_path())
            flags = f"--embed 20 {model} --steps 1 --batch-tokens 64 --device cpu --out {folders[-1]}"
            subprocess.run([COMMAND, "train", *flags.split()], check=True, capture_output=True)
        latency = f"latency {' '.join(map(str, folders))} --cases token --batch 3 --length 37 --beside pytorch"
        for change in ["steps.CHUNK_PER_THREAD = 64; steps.TOKENS_PER_THREAD = 40", AS_ON_A_GPU]:
            self.assertEqual(len(self.agreeing(latency, change)), 8)

    def test_the_default_recipe_has_a_peer_with_its_own_optimiser(self):
        (peer,) = self.agreeing(f"train ptb-fast --vocab-size 3100 {BATCH} --beside pytorch --forms eager-matmul-*")
        self.assertEqual((peer["optimizer"], peer["form"]), ("muon", "eager-matmul-f32"))

    def test_onnx_runtime_scores_alike_or_says_that_it_cannot(self):
        self.agreeing(f"score {SHAPE} {MODELS[0]} --tied {BATCH} --beside onnx")
        self.assertIn("neither a scan nor an LSTM", bench(f"score {SHAPE} {MODELS[1]} --beside onnx").stderr)

    def test_every_kernel_has_a_peer_whose_records_stand_beside_ours(self):
        for kernel in [
            "scan --rows 70 --width 9 --pass forward,dgrad",
            "lstm --rows 3 --steps 4 --width 9 --pass forward,dgrad",
            "softmax --rows 9 --width 9 --words 70 --cluster tail",
            "muon --width 24 --inputs 9",
            "update --parameters 20000",
        ]:
            with self.subTest(kernel=kernel):
                self.agreeing(f"kernel {kernel} --beside pytorch", AS_ON_A_GPU)
        records = bench("kernel conv --rows 9 --width 9 --pass forward,wgrad --beside pytorch").stdout.splitlines()
        ours, theirs = new_path(), new_path()
        ours.write_text("\n".join(records[::2]))
        theirs.write_text("\n".join(records[1::2]))
        compared = subprocess.run(
            [COMMAND, "bench", "compare", ours, theirs, "--json"], capture_output=True, check=True
        )
        self.assertEqual([json.loads(line)["ratio"] > 0 for line in compared.stdout.splitlines()], [True, True])

    def test_a_peer_that_computes_something_else_is_not_timed(self):
        faults = {
            "score": "layers.GATES['glu'] = layers.GATES['gtu']",
            "train --optimizer muon": "update.orthogonalize = lambda stack, step: stack",
        }
        for work, fault in faults.items():
            done = bench(f"{work} {SHAPE} {MODELS[1]} {BATCH} --beside pytorch --forms eager-matmul-f32", fault)
            self.assertEqual((done.returncode, done.stdout), (1, ""))
            self.assertIn("its results differ from gcnn's", done.stderr)

    def test_a_form_that_crashes_costs_only_itself(self):
        crash = "import os; torch.nn.functional.conv2d = lambda *arguments: os._exit(1)"
        done = bench(f"score {SHAPE} {MODELS[0]} {BATCH} --beside pytorch --forms eager", crash)
        peer = json.loads(done.stdout.splitlines()[1])
        self.assertEqual([form["failure"] for form in peer["forms"]], [None, "its process has ended"])
        self.assertEqual(peer["form"], "eager-matmul-f32")
