"""The report, from invented records whose ratios can be worked out by hand."""

import tempfile
import unittest
from pathlib import Path

from gpu.report import write_report
from gpu.results import Results
from gpu.sizes import FULL

CALL = {"version": 1, "rehearsal": False, "card": "NVIDIA H100", "driver": "580.1", "libraries": {"torch": "2.11"}}
CALL |= dict.fromkeys(["date", "power", "cores", "build", "commit", "nvcc", "python"])
SENTENCE = "sentence, 1 \N{MULTIPLICATION SIGN} 21 tokens | `gcnn-8b`"
MODES = ["eager", "graph", "compile+graph", "compile+static", "autotune+graph"]
FORMS = [f"{mode}-{operator}-bf16" for mode in MODES for operator in ("matmul", "conv")]


def step(speed, **more):
    times = {"seconds": 32_768 / speed, "tokens_per_second": speed, "tflops": 1, "peak_bytes": 1}
    return FULL.models["train-14"] | times | {"kernels": "hopper", "profile": []} | more


def conv(tflops, **more):
    return FULL.kernels["conv"][0] | {"pass": "forward", "seconds": 0.1 / tflops, "tflops": tflops} | more


def sentence(model, microseconds, **more):
    case = {"bench": "latency", "model": model, "case": "sentence", "batch": 1, "length": 21, "repeats": 1}
    return case | {"median_seconds": microseconds / 1e6, "tokens_per_second": 1} | more


class Report(unittest.TestCase):
    def write(self, rehearsal=False, **families):
        results = Results(Path(self.enterContext(tempfile.TemporaryDirectory())))
        results.add(call=CALL | {"rehearsal": rehearsal})
        for family, records in families.items():
            results.add(start=family, family=family)
            for record in records:
                results.add(part=family, record=record)
        self.text = write_report(Results(results.folder)).read_text()

    def row(self, start):
        line = next(line for line in self.text.splitlines() if line.startswith(f"| {start}"))
        return [cell.strip().replace("\N{MULTIPLICATION SIGN}", "x") for cell in line.split("|")[2:-1]]

    def test_a_ratio_is_met_only_against_every_form(self):
        failed = FULL.models["train-14"] | {"form": FORMS[4], "error": "the process crashed"}
        cheap = [step(300_000, form=form) for form in FORMS[:3]] + [step(420_000, form=FORMS[3]), failed]
        for compiled, expected in [
            ({}, [FORMS[3], "2.1x", "open", "lacks all compiled forms"]),
            ({FORMS[5]: 504_000}, [FORMS[5], "1.75x", "open", "lacks 5 of the compiled forms"]),
            ({FORMS[5]: 705_600}, [FORMS[5], "1.25x", "missed", "lacks 5 of the compiled forms"]),
            (dict.fromkeys(FORMS[4:], 504_000), [FORMS[4], "1.75x", "met", ""]),
        ]:
            peer = cheap + [step(speed, form=form) for form, speed in compiled.items()]
            self.write(hopper=[step(882_000)], peer=peer)
            self.assertEqual(self.row("`gcnn-14` training, 32 ")[4:], expected)

    def test_a_tuning_table_counts_only_if_it_is_faster(self):
        for tuned, expected in [
            (800_000, ["800,000 tokens/s", "with a tuning table; the peer was not measured"]),
            (600_000, ["700,000 tokens/s", "the peer was not measured"]),
        ]:
            self.write(hopper=[step(700_000)], tuned=[step(tuned, tuning="0123")])
            self.assertEqual([self.row("`gcnn-14` training, 32 ")[column] for column in (1, 7)], expected)

    def test_tuning_lists_the_launches_where_the_formula_lost(self):
        def launch(layer, *microseconds):
            trials = [{"variant": "tile", "splits": n, "seconds": time / 1e6} for n, time in enumerate(microseconds, 1)]
            return {"layer": layer, "kernel": "conv_dgrad", "trials": trials}

        launches = [launch("kept", 10, 20), launch("beaten", 30, 25, 40)]
        findings = {"task": "train", "batch": 1, "length": 2, "launches": launches}
        self.write(tuned=[{"bench": "tune", "model": "small", "findings": [findings]}])
        self.assertEqual(self.row("small: train")[2:], ["tile", "30 µs", "tile, split 2 ways", "25 µs"])
        self.assertNotIn("| kept |", self.text)

    def test_gcnns_error_is_a_distance(self):
        peer = [conv(750, form="bare-matmul-bf16", device="cuda"), conv(500, form="bare-conv-bf16", device="cuda")]
        for tflops, ok, expected in [
            (600, True, ["600 TFLOP/s", "0.8x", "met"]),
            (570, True, ["570 TFLOP/s", "0.76x", "missed"]),
            (600, False, ["wrong result", "", "missed"]),
        ]:
            ours = [conv(900, variant="sm90_128x64", error=0.01), conv(tflops, variant="auto", error=0.01, ok=ok)]
            self.write(hopper=ours, peer=peer)
            self.assertEqual([self.row("gated convolution")[column] for column in (1, 5, 6)], expected)
            self.assertEqual(self.row("cuDNN")[0], "500 TFLOP/s, 200 µs")

    def test_the_lead_is_over_the_faster_lstm(self):
        ours = [sentence("gcnn-8b", 100), sentence("lstm-2048", 800)]
        for cudnn, lead in [(600, "6x over PyTorch's"), (900, "8x over gcnn's")]:
            self.write(hopper=ours, peer=[sentence("lstm-2048", cudnn, form="graph-lstm-f16")])
            self.assertEqual(self.row(SENTENCE)[-2], lead)
        self.write(hopper=ours)
        self.assertIn("cuDNN's LSTM was not measured", self.row(SENTENCE)[-1])

    def test_portable_figures_stand_alone(self):
        self.write(portable=[step(250_000), sentence("gcnn-8b", 100)])
        row = self.row("`gcnn-14` training, 32 ")
        self.assertEqual((row[1], row[2], row[6]), ("", "250,000 tokens/s", "not measured"))
        self.assertEqual(self.row("sentence")[1], "100 µs")
        self.assertIn("kernels may be wrong", self.text)

    def test_a_rehearsal_is_no_measurement(self):
        self.write(rehearsal=True)
        self.assertTrue(self.text.startswith("# Rehearsal on NVIDIA H100"))
        self.assertEqual(self.row("the update")[6], "rehearsal")
