"""Exports in real transformers."""

import functools
import os
import random
import re
import subprocess
import sys
import unittest

import numpy as np
import torch
from support import FIXTURES, QUICK, SCRATCH, command, fixture_lines, imported, new_path, sentences
from test_torch import END, LSTM, REMEMBERS, model_of

import gcnn

# The libraries read these when they are imported.
os.environ.update(HF_HOME=str(SCRATCH / "hf"), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error")
from transformers import AutoModelForCausalLM, AutoTokenizer

LINES = ["the cat sat down a dog ran off the bat", "a", "", "the cap sank off"]
PROSE = [
    *fixture_lines(),
    *["It's 12:30, \"Café\" (and 1,000.5 cafe\u0301s) isn't well-known _here_... <unk> \u0130 \u039f\u03a3!"] * 5,
]
FRAGMENTS = [
    *" ".join(PROSE[:2] + PROSE[-1:]).split(),
    *["<s>", "</s>", "<pad>", "<unk>", "<sep>", "[UNK]", "[CLS]", "<|endoftext|>"],
    *["don\u2019t", "CAFE\u0301", "\ufb01", "人生", "😀"],
    *"'\"\u2018\u2019\u201c\u201d\u201e\u02bc-\u2010.,:(\u2014\u3001_7a\u00e9\u0301\u212b",
    *"\t\u00a0\u3000\u2009\u0085\u001c\u200b\u00ad\ufeff\u0000",
    *" " * 40,
]


@functools.cache
def exported(model):
    command("export", model, "--to", "transformers", "--out", out := new_path())
    return out


def from_pretrained(folder):
    return [kind.from_pretrained(folder, trust_remote_code=True) for kind in (AutoModelForCausalLM, AutoTokenizer)]


def in_gcnn(folder):
    return gcnn.load(folder, device="cpu", precision="f32")


class Models(unittest.TestCase):
    def assert_same_scores(self, model, tokenizer, lm, lines, tolerance=1e-4):
        expected = [score.token_logprobs for score in lm.score(lines, oov="unk", mode="sentence")]
        for side in ("left", "right"):
            batch = tokenizer(
                [tokenizer.bos_token + line + tokenizer.eos_token for line in lines], padding=True, padding_side=side
            )
            ids, mask = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"]).bool()
            with torch.no_grad():
                output = model(ids, mask, labels=ids)
            for row, logprobs in enumerate(expected):
                found = output.logits[row, mask[row]][:-1].gather(1, ids[row, mask[row]][1:, None])
                np.testing.assert_allclose(found[:, 0], logprobs, atol=tolerance)
            self.assertAlmostEqual(output.loss.item(), -np.concatenate(expected).mean(), delta=tolerance)

    def test_padded_batches_have_gcnns_scores(self):
        for source, lines in ((imported(), fixture_lines()[:5]), (model_of(REMEMBERS), LINES), (model_of(LSTM), LINES)):
            self.assert_same_scores(*from_pretrained(exported(source)), in_gcnn(source), lines)

    def test_generating_reads_each_token_once_and_follows_gcnn(self):
        for source in (model_of(0), model_of(REMEMBERS), model_of(LSTM)):
            model, tokenizer = from_pretrained(exported(source))
            batch = tokenizer(LINES, padding=True, padding_side="left", return_tensors="pt")
            time = batch["input_ids"].shape[1]
            widths = []
            model.register_forward_pre_hook(
                lambda _, __, named, to=widths: to.append(named["input_ids"].shape[1]), with_kwargs=True
            )
            for how in ({}, {"do_sample": True}, {"num_beams": 3}):
                results = []
                for use_cache in (False, True):
                    torch.manual_seed(1)
                    results.append(
                        model.generate(**batch, **how, use_cache=use_cache, max_new_tokens=5, min_new_tokens=5)
                    )
                    self.assertEqual(widths[-1], 1 if use_cache else time + 4)
                torch.testing.assert_close(*results)

            lm = in_gcnn(source)
            steps = model.generate(
                **batch, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True
            )
            for row, line in enumerate(LINES):
                state = lm.start(line)
                for logits, chosen in zip(steps.logits, steps.sequences[row, time:].tolist(), strict=True):
                    np.testing.assert_allclose(logits[row], lm.distribution(state), atol=1e-4)
                    (state,) = lm.advance([state], [chosen])

    def test_a_model_that_transformers_has_trained_and_saved_opens_on_both_sides(self):
        model, tokenizer = from_pretrained(exported(model_of(0)))
        self.assertRaisesRegex(ValueError, "vocabulary is fixed", tokenizer.add_tokens, ["new"])
        batch = tokenizer(sentences(20), padding=True, return_tensors="pt")
        optimizer, losses = torch.optim.Adam(model.train().parameters(), 0.01), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(model(**batch, labels=batch["input_ids"]).loss)
            losses[-1].backward()
            optimizer.step()
        self.assertLess(losses[-1], losses[0] - 0.3)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            model.to(dtype).save_pretrained(out := new_path())
            tokenizer.save_pretrained(out)
            self.assert_same_scores(model.float().eval(), tokenizer, in_gcnn(out), LINES)
        model, tokenizer = from_pretrained(out)
        self.assert_same_scores(model.float(), tokenizer, in_gcnn(out), LINES)
        self.assertRaisesRegex(ValueError, "already holds a model for transformers", in_gcnn(out).save, out)
        gcnn.torch.save(gcnn.torch.load(out), own := new_path())
        self.assert_same_scores(model, tokenizer, in_gcnn(own), LINES)

    def test_the_cards_example_runs_without_gcnn_and_no_file_has_a_path(self):
        folder = exported(model_of(REMEMBERS))
        for file in folder.iterdir():
            self.assertNotIn(os.fsencode(SCRATCH.name), file.read_bytes(), file.name)
        example = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        script = f"import sys; sys.modules['gcnn'] = None; NAME = sys.argv[1]\n{example.replace('The', 'the cat')}"
        done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
        self.assertTrue(done.stdout.startswith(" the cat"), done.stderr)


class Tokenizers(unittest.TestCase):
    def test_every_kind_gives_gcnns_ids_and_text(self):
        files = [path for path in sorted((FIXTURES / "tokenizers").iterdir()) if path.name != "expected.json"]
        kinds = [{"tokenizer": kind} for kind in ("whitespace", "words", "chars", "bpe", *files)]
        kinds += [{"tokenizer": kind, "lowercase": True, "mode": "sentence"} for kind in ("words", "chars", "bpe")]
        choose = random.Random(1)
        for kind in kinds:
            with self.subTest(kind):
                run = gcnn.train(PROSE, new_path(), layers="[(8,1)]", steps=1, **kind, **QUICK | {"window": None})
                lm, tokenizer = in_gcnn(run), AutoTokenizer.from_pretrained(exported(run.path), trust_remote_code=True)
                self.assertEqual(len(tokenizer), len(lm.vocabulary))
                random_lines = ["".join(choose.choices(FRAGMENTS, k=choose.randrange(12))) for _ in range(300)]
                for line in [*PROSE[-8:], "<s> a </s>", *random_lines]:
                    ids = lm.encode(line)
                    self.assertEqual(tokenizer.encode(line), ids, ascii(line))
                    self.assertEqual(tokenizer.decode([END, *ids]), lm.decode([END, *ids]), ascii(line))
                ids = [END, *lm.encode(PROSE[0]), END, END, *lm.encode(PROSE[1]), END]
                self.assertEqual(tokenizer.encode(f"\n{PROSE[0]}\r\n\n{PROSE[1]}\n"), ids)
                for cut in range(2, 10):
                    self.assertEqual(tokenizer.decode(ids[:cut]) + tokenizer.decode(ids[cut:]), lm.decode(ids))
                self.assertEqual(tokenizer.decode([1, *ids, 1], skip_special_tokens=True), lm.decode(ids[1:-1]))
