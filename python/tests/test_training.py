"""Preparing and training."""

import multiprocessing
import signal
import unittest

from support import QUICK, command, new_path, sentences

import gcnn

SMALL = {"layers": "[(16,3)]", **QUICK}
ONE_THREAD = {"device": "cpu", "threads": 1}


def weights(run):
    return (run / "model.safetensors").read_bytes()


class Training(unittest.TestCase):
    def test_strings_are_prepared_as_the_lines_of_a_file_are(self):
        lines = ['{"text": "not json"}', "", "café \U0001f600", *sentences(40)]
        file, expected = new_path(), new_path()
        file.write_text("\n".join(lines) + "\n", encoding="utf-8")
        command("prepare", "--train", file, "--input", "text", "--out", expected)
        prepared = gcnn.prepare((line for line in lines), new_path(), valid=[f"{line}\n" for line in lines[3:6]])
        self.assertEqual(prepared.tokens, {"train": 208, "valid": 15})
        for name in ("vocabulary.json", "train.shard"):
            self.assertEqual((prepared.path / name).read_bytes(), (expected / name).read_bytes(), name)

    def test_a_run_is_the_commands_and_reports_its_progress(self):
        data, expected = gcnn.prepare(sentences(100), new_path(), valid=sentences(9)), new_path()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
        (summary,) = command("train", data.path, "--out", expected, "--steps=6", "--lr=0.01", *flags)
        heard = []
        run = gcnn.train(data, new_path(), steps=6, lr=0.01, progress=heard.append, **SMALL)
        self.assertEqual(weights(run.path), weights(expected))
        self.assertEqual([event.step for event in heard if event.loss is not None], [1, 2, 3, 4, 5, 6])
        self.assertEqual(heard[-1], gcnn.Progress(6, 6, valid_perplexity=summary["valid_perplexity"]))
        self.assertEqual(run.valid_perplexity, summary["valid_perplexity"])

    def test_a_plan_and_a_run_like_another_give_the_same_weights_and_runs_compare(self):
        data, out, plot = gcnn.prepare(sentences(100), new_path(), valid=sentences(9)), new_path(), new_path()
        plan = gcnn.train(data, out, steps=3, dry_run=True, **SMALL)
        self.assertFalse(out.exists())
        first = gcnn.train(data, out, **plan.settings, **ONE_THREAD)
        self.assertEqual((plan.parameters, plan.train_tokens, plan.valid_tokens), (first.parameters, 500, 45))
        same, slower = (gcnn.train(out=new_path(), like=first, lr=lr, **ONE_THREAD) for lr in (None, 0.001))
        self.assertEqual(weights(same.path), weights(out))
        rows = gcnn.compare(first, slower, out=plot)
        self.assertEqual([row.settings for row in rows], [{"lr": plan.settings["lr"]}, {"lr": 0.001}])
        self.assertEqual([row.valid_perplexity for row in rows], [first.valid_perplexity, slower.valid_perplexity])
        self.assertIn("0.001", str(rows))
        self.assertIn("<svg", plot.read_text())

    def test_a_signal_and_a_callbacks_exception_save_the_run(self):
        whole = gcnn.train(sentences(200), new_path(), steps=12, **SMALL)
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        for kind, stop in [
            (KeyboardInterrupt, lambda: signal.raise_signal(signal.SIGINT)),
            (SystemExit, lambda: signal.raise_signal(signal.SIGTERM)),
            (KeyError, {}.popitem),
        ]:
            out = new_path()
            with self.assertRaises(kind):
                gcnn.train(
                    sentences(200), out, steps=12, progress=lambda at, stop=stop: at.step == 3 and stop(), **SMALL
                )
            resumed = gcnn.train(sentences(200), out, resume=True)
            self.assertIn(resumed.resumed_from, (3, 4, 5))
            self.assertEqual(weights(out), weights(whole.path))

    @unittest.skipUnless(hasattr(signal, "setitimer"), "needs timers")
    def test_a_signal_stops_a_run_that_has_no_callback(self):
        out = new_path()

        def interrupt_once_started(*_):
            if (out / "metrics.jsonl").exists():
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt_once_started))
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        with self.assertRaises(KeyboardInterrupt):
            gcnn.train(sentences(200), out, steps=10**9, **SMALL)
        self.assertTrue((out / "checkpoint.safetensors").exists())

    @unittest.skipUnless(hasattr(signal, "setitimer"), "needs timers")
    def test_a_signal_stops_the_work_before_training(self):
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
        text, out = new_path(), new_path()
        text.write_text("\n".join(sentences(1000)) * 2000)
        data = gcnn.prepare(sentences(1000), new_path())
        for call in (lambda: gcnn.prepare(text, out, tokenizer="bpe"), lambda: gcnn.train(data, out, time="10h")):
            with self.assertRaises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                call()
            # Work that had run to its end would have left its result.
            self.assertEqual(list(out.glob("*.json")), [])

    @unittest.skipUnless("fork" in multiprocessing.get_all_start_methods(), "needs fork")
    def test_a_pool_that_is_made_during_a_run_does_not_keep_its_lock(self):
        out, fork = new_path(), multiprocessing.get_context("fork")

        def make_a_pool(at):
            if at.step == 1 and at.loss is not None:
                self.addCleanup(fork.Pool(1).terminate)

        gcnn.train(sentences(50), out, steps=2, progress=make_a_pool, **SMALL)
        self.assertEqual(gcnn.train(sentences(50), out, steps=3, resume=True).steps, 3)

    def test_bad_settings_are_named_and_leave_nothing(self):
        for kind, cause, data, settings in [
            (TypeError, "'epoch'", ["a b"], {"epoch": 1}),
            (ValueError, "epochs", ["a b"], {"epochs": "many"}),
            (ValueError, "lr", ["a b"], {"lr": -1}),
            (ValueError, "lr", ["a b"], {"lr": float("nan")}),
            (ValueError, "time", ["a b"], {"time": -1}),
            (ValueError, "is none of tiny", ["a b"], {"preset": "huge"}),
            (TypeError, "item 1 of data", ["a b", 7], {}),
            (TypeError, "path or an iterable", 7, {}),
            (ValueError, "is empty", [], {}),
            (FileNotFoundError, "nowhere", "nowhere", {}),
            (TypeError, "callable", ["a b"], {"progress": True}),
        ]:
            out = new_path()
            with self.subTest(cause), self.assertRaisesRegex(kind, cause):
                gcnn.train(data, out, **settings)
            self.assertFalse(out.exists())
