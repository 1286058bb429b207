"""Parts that pass, fail, hang or are missing, played by small programs."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
import zipfile
from pathlib import Path
from unittest import mock

from gpu import pack, peer_lines
from gpu.bundle import REPOSITORY, Bundle, Refusal
from gpu.parts import Part, Site, Stage, all_parts
from gpu.peer_batch import unmeasured
from gpu.process import execute, has_live_member
from gpu.results import Results
from gpu.schedule import Schedule, select
from gpu.sizes import FULL

CALL = {"version": 1, "rehearsal": False, "card": "H100"}


def shell(name, script, limit=60, stage=Stage.KERNELS, **fields):
    return Part(name, stage, limit, [["sh", "-c", script]], **fields)


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


class InFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        self.warnings = self.enterContext(contextlib.redirect_stderr(io.StringIO()))


class Processes(unittest.TestCase):
    def test_a_stopped_command_leaves_no_child(self):
        lines, script = [], "trap '' TERM; sleep 600 & echo $$; sleep 600"
        ending = execute(["sh", "-c", script], os.environ, must_stop=lambda: bool(lines), on_line=lines.append)
        self.assertIsNone(ending.code)
        self.assertFalse(has_live_member(int(lines[0])))
        self.assertTrue(has_live_member(os.getpgrp()))


class Scheduling(InFolder):
    def call(self, *parts, seconds=60):
        """Each part's status, in the order in which they began, as it is read back."""
        results = Results(self.folder)
        results.add(call=CALL)
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "benches")}
        Schedule(results, environment, time.monotonic() + seconds, self.folder / "peer").run(list(parts))
        self.results = Results(self.folder)
        return [(name, part.status.value) for name, part in self.results.parts.items()]

    def test_a_bad_part_costs_no_other(self):
        statuses = self.call(
            shell("hangs", "sleep 600", limit=0.1),
            shell("fails", "echo why >&2; exit 3"),
            Part("absent", Stage.KERNELS, 60, [[str(self.folder / "nothing")]]),
            shell("lacks", "true", missing="no PyTorch"),
            shell("passes", "echo fine"),
        )
        self.assertEqual([status for _, status in statuses], ["timed out", "failed", "failed", "missing", "passed"])
        self.assertEqual(self.results.parts["fails"].detail, "exit status 3: why")
        with zipfile.ZipFile(self.folder / "logs.zip") as logs:
            self.assertIn("\nwhy\n", logs.read("1/fails.log").decode())

    def test_records_are_on_disk_while_their_part_runs(self):
        script = f"""echo '{{"early": 1}}'; until grep -q early {self.folder}/results.jsonl; do sleep 0.02; done"""
        self.assertEqual(self.call(shell("waits", script, limit=10)), [("waits", "passed")])

    def test_checks_overlap_and_timed_parts_do_not(self):
        meet = f"touch {self.folder}/%s; until [ -e {self.folder}/%s ]; do sleep 0.02; done"
        alone = f"mkdir {self.folder}/gpu && sleep 0.1 && rmdir {self.folder}/gpu"
        checks = [shell(a, meet % (a, b), 10, Stage.CHECKS) for a, b in ("ab", "ba")]
        statuses = self.call(*checks, shell("c", alone), shell("d", alone), shell("e", alone, stage=Stage.REST))
        self.assertEqual([status for _, status in statuses], ["passed"] * 5)

    def test_after_a_hang_the_rest_of_hopper_goes_last(self):
        statuses = self.call(
            shell("tests", "sleep 600", 0.1, Stage.CHECKS, family="hopper"),
            shell("conv", "true", family="hopper"),
            shell("portable", "true", family="portable"),
            shell("tiles", "true", stage=Stage.REST, family="portable", unless="conv"),
            shell("needless", "true", stage=Stage.REST, unless="portable"),
        )
        self.assertEqual([name for name, _ in statuses], ["tests", "portable", "tiles", "conv"])

    def test_a_second_call_finishes_what_the_deadline_cut(self):
        self.call(shell("a", "echo '{}x'; echo '{\"n\": 1}'"))
        statuses = self.call(shell("b", "sleep 600"), shell("a", "false"), shell("c", "true"), seconds=0.3)
        self.assertEqual(statuses, [("a", "passed"), ("b", "unfinished"), ("c", "unfinished")])
        with self.results.path.open("a") as file:
            file.write('{"part": "b", "rec')
        every = [shell("warm-a", "true", prepares="a"), shell("warm-c", "true", prepares="c")]
        every += [shell(name, "true") for name in "abc"]
        chosen = select(every, ["*"], Results(self.folder), resume=True)
        self.assertEqual([part.name for part in chosen], ["warm-c", "b", "c"])
        self.assertEqual({status for _, status in self.call(*chosen)}, {"passed"})
        self.assertEqual((len(self.results.calls), self.results.parts["a"].records), (3, [{"n": 1}]))
        self.assertRaisesRegex(Refusal, "matches none", select, every, ["z"], self.results, resume=False)

    def test_a_signal_is_handled_whichever_thread_receives_it(self):
        handled = self.folder / "handled"
        self.addCleanup(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: handled.touch()))
        part = shell("waits", f"echo ready; until [ -e {handled} ]; do sleep 0.02; done")

        def signal_this_worker(_line):
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

        with mock.patch("gpu.schedule.parse_record", signal_this_worker):
            self.assertEqual(self.call(part), [("waits", "passed")])

    def test_the_headlines_come_first_each_beside_the_peer(self):
        names = [part.name for part in all_parts(FULL, Site(Bundle(self.folder), self.folder, self.folder, None, True))]
        headlines = [
            name for each in ("train-14", "score-8b", "sentence") for name in (f"{each}-hopper", f"peer-{each}")
        ]
        self.assertEqual(names[:9], ["doctor", "recipe-hopper", *headlines, "ptb"])
        later = ["compiled-train-14", "conv-hopper", "tune-train-14", "sanitizer-hopper"]
        self.assertEqual(sorted(later, key=names.index), later)

    def test_a_resumed_part_of_the_peer_leaves_out_what_was_measured(self):
        line = peer_lines.subjects(FULL)["score-8b"][0] + peer_lines.common_flags(FULL, peer_lines.CHEAP)
        jobs = [job for job, _ in peer_lines.plan([line])]
        timed, failed = (job.label() | {"form": job.form.name} for job in jobs[:2])
        (self.folder / "peer").write_text(f"{json.dumps(timed)}\n{json.dumps(failed | {'error': 'crashed'})}\n")
        self.assertCountEqual(unmeasured(jobs, self.folder / "peer"), jobs[1:])

    def test_unlike_results_are_not_mixed(self):
        self.call()
        for change in [{"card": "H200"}, {"rehearsal": True}, {"version": 2}]:
            self.assertRaises(Refusal, self.results.add, call=CALL | change)
        self.assertEqual(len(Results(self.folder).calls), 1)

    def test_the_sanitizer_needs_a_test_that_ran_and_no_finding(self):
        stand_in = [sys.executable, "-m", "gpu.sanitizer_stand_in"]
        finds = program(self.folder / "finds", 'code=$4; shift 6; "$@"; echo "ERROR SUMMARY: 2 errors"; exit $code')
        for sanitizer, passed, status, detail in [
            (stand_in, 1, "passed", "1 passed"),
            (stand_in, 0, "failed", "no test ran"),
            ([str(finds)], 1, "failed", "2 errors"),
            (None, 1, "missing", "no compute-sanitizer"),
        ]:
            site = Site(Bundle(self.folder), self.folder, self.folder, sanitizer, has_torch=False)
            program(site.bundle.tests, f"echo 'test result: ok. {passed} passed; 0 failed; 0 ignored'")
            (self.folder / "results.jsonl").unlink(missing_ok=True)
            part = next(part for part in all_parts(FULL, site) if part.name == "sanitizer-portable")
            self.assertEqual(self.call(part), [(part.name, status)])
            self.assertIn(detail, self.results.parts[part.name].detail)


class WholeCall(InFolder):
    def run_script(self, gcnn, *flags):
        bundle = Bundle(self.folder / "a bundle")
        program(bundle.gcnn, gcnn)
        bundle.manifest.write_text('{"version": 1, "build": "0", "commit": null, "nvcc": null}')
        # Without site packages there is no PyTorch.
        command = [sys.executable, "-S", REPOSITORY / "benches/gpu", "run", self.folder / "out", *flags]
        code = subprocess.run([*command, "--bundle", bundle.folder], capture_output=True, check=False).returncode
        return code, (self.folder / "out/report.md").read_text()

    def test_a_missing_part_is_excused_and_a_failed_one_is_not(self):
        code, report = self.run_script("true", "--parts", "doctor,peer-models,ptb")
        self.assertEqual(code, 0)
        self.assertRegex(report, r"`peer-models` \| missing .* no PyTorch")
        self.assertEqual(self.run_script("false", "--parts", "doctor")[0], 1)

    def test_a_rehearsal_excuses_nothing(self):
        self.assertEqual(self.run_script("true", "--rehearse", "--parts", "peer-models")[0], 1)

    def test_a_signal_ends_the_part_and_leaves_a_report(self):
        code, report = self.run_script(
            f"kill -{signal.SIGTERM.value} $PPID; sleep 600", "--parts", "doctor,conv-hopper"
        )
        self.assertEqual(code, 1)
        self.assertRegex(report, r"`doctor` \| unfinished .*\n.*`conv-hopper` \| unfinished .* not started")


class Packing(InFolder):
    def test_executables_come_from_cargos_messages(self):
        messages = [
            {"target": {"kind": ["lib"], "name": "gcnn"}, "executable": None},
            {"target": {"kind": ["test"], "name": "gpu"}, "executable": "/t/deps/gpu-1f"},
            {"target": {"kind": ["bin"], "name": "gcnn"}, "executable": "/t/gcnn"},
            {"reason": "build-finished"},
        ]
        found = pack.executables("\n".join(map(json.dumps, messages)))
        self.assertEqual(found, (Path("/t/gcnn"), Path("/t/deps/gpu-1f")))

    def test_nvcc_12_is_preferred_unless_another_is_named(self):
        newer = program(self.folder / "nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
        older = program(self.folder / "bin/nvcc", "echo 'Cuda compilation tools, release 12.8, V12.8.93'")
        with mock.patch.dict(os.environ, PATH=str(self.folder), CUDA_HOME=str(self.folder), NVCC=""):
            self.assertEqual(pack.choose_nvcc(), (str(older), "12.8"))
            os.environ["NVCC"] = str(newer)
            self.assertEqual(pack.choose_nvcc(), (str(newer), "13.0"))

    def test_a_refusal_loses_nothing(self):
        bundle, plain, cuda = Bundle(self.folder / "bundle"), Path("/bin/true"), self.folder / "cuda"
        cuda.write_bytes(plain.read_bytes() + pack.FATBIN_MAGIC)
        pack.pack(bundle, (cuda, cuda), self.folder)
        size = pack.pack(bundle, (cuda, cuda), self.folder)
        self.assertIn("driver 580", self.warnings.getvalue())
        self.assertRaisesRegex(Refusal, "no CUDA kernels", pack.pack, bundle, (cuda, plain), self.folder)
        self.assertRaisesRegex(Refusal, "other than a bundle", pack.pack, Bundle(self.folder), None, self.folder)
        built = {"choose_nvcc": lambda: ("nvcc", "12.8"), "build": lambda _: (cuda, cuda)}
        with mock.patch.multiple(pack, MAX_BYTES=size - 1, **built):
            self.assertRaisesRegex(Refusal, "the limit", pack.pack, bundle, None, self.folder)
        self.assertEqual(subprocess.call([bundle.gcnn]), 0)
        self.assertTrue((bundle.fixtures / "README.md").is_file())
