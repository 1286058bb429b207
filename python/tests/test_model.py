"""Loading, scoring, generating and states."""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import COMMAND, FIXTURES, QUICK, command, fixture_lines, imported, new_path, sentences, trained

import gcnn

LINES = fixture_lines()
EXPECTED = json.loads((FIXTURES / "fairseq/adaptive/expected.json").read_text())
LM = gcnn.load(imported(), device="cpu", precision="f32", threads=2)


def logprobs(lm=LM):
    return [score.logprob for score in lm.score(LINES)]


def work_in_a_worker(_):
    """Uses the parent's model, and all that needs threads of its own."""
    run = gcnn.train(sentences(50), new_path(), layers="[(16,2)]", steps=1, **QUICK)
    return logprobs(), logprobs(gcnn.load(imported(), device="cpu", precision="f32")), run.steps


class Scores(unittest.TestCase):
    def test_they_are_fairseqs(self):
        for score, expected in zip(LM.score(iter(LINES), oov="unk"), EXPECTED["sentence_logprobs"], strict=True):
            self.assertEqual(score.token_logprobs.dtype, np.float32)
            np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
        for stream in LM.score(["\n".join(LINES)] * 2, oov="unk", mode="stream"):
            np.testing.assert_allclose(stream.token_logprobs, EXPECTED["stream_logprobs"], atol=1e-4)
        evaluation = LM.evaluate(LINES, mode="sentence")
        self.assertAlmostEqual(evaluation.perplexity / EXPECTED["sentence_perplexity"], 1, 4)
        self.assertEqual(LM.evaluate(FIXTURES / "fairseq/adaptive/text.txt", mode="sentence"), evaluation)

    def test_they_are_the_commands(self):
        request = {"text": "qzx " + LINES[0], "context": LINES[1]}
        (expected,) = command("score", imported(), "--precision=f32", "--no-eos", text=json.dumps(request))
        (score,) = LM.score([request["text"]], context=request["context"], eos=False)
        self.assertEqual([LM.vocabulary[id] for id in score.ids], expected["words"])
        for key in ("logprob", "oov", "bytes", "bits_per_byte"):
            self.assertAlmostEqual(getattr(score, key), expected[key], msg=key)
        (expected,) = command("generate", imported(), "--precision=f32", "--prompt", LINES[0], "--seed=5", "--top-k=9")
        self.assertEqual(LM.generate(LINES[0], seed=5, top_k=9).text, expected["text"])

    def test_states_fork_and_advance_to_the_same_scores(self):
        lines = [[*LINES[0].split()[:2], word, "</s>"] for word in (*LINES[1].split()[:2], "qzx")]
        states, totals = [copy.deepcopy(LM.start())] * 3, np.zeros(3)
        for words in zip(*lines, strict=True):
            totals += LM.score_next(states, words)
            states = LM.advance(states, words)
        expected = [score.logprob for score in LM.score(" ".join(line[:-1]) for line in lines)]
        np.testing.assert_allclose(totals, expected, atol=1e-4)

    def test_a_string_is_text_and_words_have_their_places_with_any_tokenizer(self):
        text = "the cat sät down"
        for tokenizer in ("whitespace", "bpe", "chars"):
            with self.subTest(tokenizer):
                lm = trained(tokenizer)
                (score,) = lm.score([text], words=True, likeliest=True)
                places = [(word.word, text[word.start : word.end]) for word in score.word_logprobs]
                self.assertEqual(places, [(word, word) for word in (*text.split(), "")])
                states = [lm.start(), lm.start("the"), *lm.advance([lm.start("the")] * 2, [" cat", " cat sät"])]
                expected = [word.logprob for word in score.word_logprobs[:-1]]
                np.testing.assert_allclose(lm.score_next(states, ["the", " cat", " sät", " down"]), expected, atol=1e-3)
                state = lm.start()
                for id, is_likeliest in zip(score.ids, score.likeliest, strict=True):
                    self.assertEqual(is_likeliest, lm.distribution(state).argmax() == id)
                    (state,) = lm.advance([state], [id])

    def test_prompts_are_continued_together_even_from_inside_a_token(self):
        generated = trained("bpe").generate(["the do", "a cat"], temperature=0, stop=[" down", " off"])
        self.assertEqual([each.text for each in generated], ["g ran", " sat"])

    def test_top_k_is_the_head_of_the_distribution(self):
        state = LM.start(LINES[0])
        distribution = LM.distribution(state)
        best = LM.top_k(LINES[0], 5)
        self.assertEqual([word.word for word in best], [LM.vocabulary[id] for id in np.argsort(-distribution)[:5]])
        self.assertEqual(LM.top_k([state, state], 5), [best, best])
        self.assertAlmostEqual(np.exp(distribution).sum(), 1, 4)
        ids = np.array([word.id for word in best])
        np.testing.assert_allclose(LM.score_next([state] * 5, ids), distribution[ids], atol=1e-5)

    def test_bad_input_raises_an_ordinary_exception(self):
        other = gcnn.load(imported(), device="cpu")
        for kind, cause, call in [
            (FileNotFoundError, "nowhere", lambda: gcnn.load("nowhere")),
            (ValueError, "not a model", lambda: gcnn.load(FIXTURES)),
            (ValueError, "not a device", lambda: gcnn.load(imported(), device="tpu")),
            (ValueError, "precision", lambda: gcnn.load(imported(), precision="f8")),
            (ValueError, "threads", lambda: gcnn.load(imported(), device="cpu", threads=0)),
            (TypeError, "list of strings", lambda: LM.score("one line")),
            (TypeError, "", lambda: LM.score([b"bytes"])),
            (UnicodeError, "surrogates", lambda: LM.score(["\ud800"])),
            (ValueError, "1 lines and 2 contexts", lambda: LM.score(["a"], context=["b", "c"])),
            (ValueError, "batch_tokens", lambda: LM.score(["a"], batch_tokens=0)),
            (ValueError, "sentence, stream", lambda: LM.score(["a"], mode="word")),
            (ValueError, "top_p", lambda: LM.generate(top_p=0)),
            (ValueError, "tokens", lambda: LM.generate(tokens=-1)),
            (ValueError, "is empty", lambda: LM.evaluate([])),
            (ValueError, "outside the vocabulary", lambda: LM.advance([LM.start()], [10**6])),
            (ValueError, "outside the vocabulary", lambda: LM.score_next([LM.start()], [2**32 - 1])),
            (ValueError, "outside the vocabulary", lambda: LM.advance([LM.start()], [-1])),
            (ValueError, "outside the vocabulary", lambda: LM.decode([10**6])),
            (ValueError, "is a piece", lambda: trained("bpe").advance([trained("bpe").start()], ["Ġ"])),
            (ValueError, "another model", lambda: LM.top_k(other.start())),
        ]:
            with self.subTest(cause), self.assertRaisesRegex(kind, cause):
                call()
        self.assertEqual((LM.score([]), LM.advance([], []), LM.top_k("", 0)), ([], [], []))


class Processes(unittest.TestCase):
    def test_threads_share_a_model(self):
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(list(pool.map(logprobs, [LM] * 16)), [logprobs()] * 16)

    def test_other_threads_run_while_it_computes(self):
        # With so long an interval, this thread gets the interpreter back only if the other one lets go of it.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        seen, scored = threading.Event(), []

        def score_until_seen():
            while not seen.is_set() and len(scored) < 10_000:
                scored.append(LM.score(LINES))

        worker = threading.Thread(target=score_until_seen)
        worker.start()
        seen.set()
        worker.join()
        self.assertLess(len(scored), 10_000)

    def test_a_model_pickles_by_path_and_a_score_by_value(self):
        pickled = pickle.dumps(LM)
        self.assertLess(len(pickled), 1000)
        self.assertEqual(logprobs(pickle.loads(pickled)), logprobs())
        self.assertEqual(pickle.loads(pickle.dumps(LM.score(LINES)))[0].logprob, logprobs()[0])

    def test_a_model_outlasts_its_files_and_its_pickle_notices_other_weights(self):
        folder = shutil.copytree(imported(), new_path())
        lm = gcnn.load(folder, device="cpu", precision="f32")
        pickled = pickle.dumps(lm)
        shutil.copytree(trained("whitespace").path, folder, dirs_exist_ok=True)
        self.assertEqual([logprobs(lm), logprobs(copy.deepcopy(lm))], [logprobs()] * 2)
        with self.assertRaisesRegex(ValueError, "other weights"):
            pickle.loads(pickled)

    def test_python_ends_quietly_while_a_daemon_thread_scores(self):
        script = f"""if True:
            import gcnn, threading
            lm, started = gcnn.load({str(imported())!r}, device="cpu"), threading.Event()
            def score():
                while True:
                    lm.score(["a b"])
                    started.set()
            threading.Thread(target=score, daemon=True).start()
            started.wait()"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_ctrl_c_while_a_first_score_loads_numpy_is_a_keyboard_interrupt(self):
        script = f"""if True:
            import gcnn, sys
            class Interrupter:
                def find_spec(name, *_):
                    if name == "numpy":
                        raise KeyboardInterrupt
            sys.meta_path.insert(0, Interrupter)
            gcnn.load({str(imported())!r}, device="cpu").score(["a b"])"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual(done.stderr.splitlines()[-1], "KeyboardInterrupt")

    @unittest.skipUnless("fork" in multiprocessing.get_all_start_methods(), "needs fork")
    def test_a_fork_does_not_wait_for_a_thread_that_evaluates_a_pipe(self):
        pipe = new_path()
        os.mkfifo(pipe)
        with ThreadPoolExecutor(1) as thread:
            evaluation = thread.submit(LM.evaluate, pipe)
            with pipe.open("w") as writer:
                child = multiprocessing.get_context("fork").Process(target=int)
                child.start()
                child.join()
                writer.write("\n".join(LINES))
        self.assertEqual(evaluation.result(), LM.evaluate(LINES))

    @unittest.skipUnless("fork" in multiprocessing.get_all_start_methods(), "needs fork")
    def test_forked_workers_compute_even_if_a_thread_was_busy(self):
        expected = work_in_a_worker(None)
        done = threading.Event()

        def keep_busy():
            while not done.is_set():
                logprobs()

        busy = threading.Thread(target=keep_busy)
        busy.start()
        self.addCleanup(busy.join)
        self.addCleanup(done.set)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            self.assertEqual(pool.map_async(work_in_a_worker, range(8), 1).get(120), [expected] * 8)

    def test_the_command_has_its_exit_statuses_and_imports_little(self):
        self.assertIn(gcnn.__version__, subprocess.check_output([COMMAND, "--version"], text=True))
        for arguments, status in [(["info", "nowhere"], 1), (["--nonsense"], 2)]:
            self.assertEqual(subprocess.run([COMMAND, *arguments], capture_output=True).returncode, status)
        script = "import gcnn, sys; gcnn.decoders.PyctcdecodeLM; print(*sys.modules)"
        modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        self.assertEqual({"numpy", "torch", "pyctcdecode", "flashlight"} & set(modules), set())
