"""The adapters, inside the real pyctcdecode and flashlight-text."""

import itertools
import multiprocessing
import pickle
import random
import string
import sys
import unittest
from pathlib import Path

import numpy as np
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.dictionary import Dictionary
from pyctcdecode import Alphabet, BeamSearchDecoderCTC
from support import fixture_lines, imported, sentences, trained

import gcnn
from gcnn.decoders import FlashlightLM, PyctcdecodeLM

TOKENIZERS = ("whitespace", "bpe", "chars")
LABELS = ["<pad>", "|", *string.ascii_lowercase]
BLANK, SPACE = 0, 1
SAID, HEARD = "the cat sat down", "the cap sat dawn"


def emissions(ending=""):
    """Log-probabilities in which `HEARD` is a little likelier than `SAID`, with a blank after each letter."""
    frames = []
    for said, heard in zip(SAID + ending, HEARD + ending, strict=True):
        letter, blank = np.full((2, len(LABELS)), 1e-6)
        letter[LABELS.index(said.replace(" ", "|"))] += 0.4
        letter[LABELS.index(heard.replace(" ", "|"))] += 0.6
        blank[BLANK] = 1
        frames += [letter, blank]
    return np.log(frames).astype(np.float32)


def pyctcdecoder(adapter):
    return BeamSearchDecoderCTC(Alphabet.build_alphabet(LABELS), adapter)


class Pyctcdecode(unittest.TestCase):
    def test_the_model_corrects_what_was_heard_and_adds_exactly_its_score(self):
        self.assertEqual(pyctcdecoder(None).decode(emissions()), HEARD)
        for tokenizer, ending in itertools.product(TOKENIZERS, ("", " ")):
            with self.subTest(tokenizer=tokenizer, ending=ending):
                lm = trained(tokenizer)
                decoder = pyctcdecoder(PyctcdecodeLM(lm, alpha=0.7, beta=1.25))
                beams = decoder.decode_beams(emissions(ending), beam_prune_logp=-100)
                self.assertEqual((beams[0][0], len(beams)), (SAID, 4))
                for text, _, _, acoustic, total in beams:
                    self.assertAlmostEqual(total - acoustic, 0.7 * lm.score([text])[0].logprob + 1.25 * 4, 3)

    def test_an_unfinished_word_pays_for_its_spelling(self):
        for tokenizer in TOKENIZERS:
            charge = PyctcdecodeLM(trained(tokenizer), alpha=1).score_partial_token
            charges = [charge(letters) for letters in ("", "do", "dq", "dqx", "dqx" * 100)]
            self.assertEqual(charges, sorted(set(charges), reverse=True), tokenizer)
            self.assertTrue(charges[0] == 0 and np.isfinite(charges[-1]))
        # One word in eight starts with "ca".
        self.assertAlmostEqual(np.exp(PyctcdecodeLM(trained("whitespace"), 1).score_partial_token("ca")), 1 / 8, 1)

    def test_any_order_of_questions_gets_the_scores_of_whole_lines(self):
        # This model has tails, and so many hypotheses outlast the cache.
        lm = gcnn.load(imported(), device="cpu", precision="f32")
        adapter, choose = PyctcdecodeLM(lm, alpha=1, beta=0), random.Random(1).choice
        words = [*" ".join(fixture_lines()).split(), "qzx"]
        hypotheses = [("", 0.0, adapter.get_start_state())]
        for _ in range(3000):
            (text, total, state), word = choose(hypotheses), choose(words)
            score, state = adapter.score(state, word)
            hypotheses.append((f"{text} {word}", total + score, state))
        expected = [score.logprob for score in lm.score([text for text, _, _ in hypotheses], eos=False)]
        np.testing.assert_allclose([total for _, total, _ in hypotheses], expected, atol=1e-3)

    @unittest.skipUnless(sys.platform == "linux", "reads /proc")
    def test_memory_does_not_grow(self):
        lm = gcnn.load(imported(), device="cpu", threads=1)
        adapter, choose = PyctcdecodeLM(lm), random.Random(1).choice

        def pages_after(utterances):
            for _ in range(utterances):
                state = adapter.get_start_state()
                for _ in range(20):
                    _, state = adapter.score(state, choose(lm.vocabulary))
            return int(Path("/proc/self/statm").read_text().split()[1])

        # Keeping these 10,000 states would take 7,000 pages.
        self.assertLess(-pages_after(200) + pages_after(500), 1000)

    @unittest.skipUnless("fork" in multiprocessing.get_all_start_methods(), "needs fork")
    def test_a_pool_decodes_and_weights_change(self):
        decoder = pyctcdecoder(pickle.loads(pickle.dumps(PyctcdecodeLM(trained("whitespace").path, alpha=1))))
        self.assertEqual(decoder.decode(emissions()), SAID)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            self.assertEqual(decoder.decode_batch(pool, [emissions()] * 4), [SAID] * 4)
        decoder.reset_params(alpha=0.0)
        self.assertEqual(decoder.decode(emissions()), HEARD)
        with self.assertRaisesRegex(ValueError, "unk_score_offset"):
            decoder.reset_params(unk_score_offset=-5.0)

    def test_another_models_state_is_refused(self):
        first, second = (PyctcdecodeLM(trained(tokenizer)) for tokenizer in TOKENIZERS[:2])
        state = first.get_start_state()
        first.score(state, "the")
        with self.assertRaisesRegex(ValueError, "another model"):
            second.score(state, "the")


class Flashlight(unittest.TestCase):
    def assert_decodes(self, decoder, lm, text_of):
        heard = emissions(" ")
        # The second utterance starts from nothing that the first has left.
        for _ in range(2):
            best = decoder.decode(heard.ctypes.data, *heard.shape)[0]
            self.assertEqual(text_of(best), SAID)
            self.assertAlmostEqual(best.lmScore, lm.score([SAID])[0].logprob, 3)

    def test_a_lexicon_decoder(self):
        words = [*sorted(set(" ".join([*sentences(50), HEARD]).split())), "<unk>"]
        dictionary = Dictionary(words)
        options = flashlight.LexiconDecoderOptions(20, 5, 20, 1, 0, -np.inf, 0, False, flashlight.CriterionType.CTC)
        for tokenizer in TOKENIZERS:
            lm = FlashlightLM(trained(tokenizer), dictionary)
            trie, start = flashlight.Trie(len(LABELS), SPACE), lm.start(False)
            for index, word in enumerate(words[:-1]):
                trie.insert([*map(LABELS.index, word), SPACE], index, lm.score(start, index)[1])
            trie.smear(flashlight.SmearingMode.MAX)
            decoder = flashlight.LexiconDecoder(options, trie, lm, SPACE, BLANK, len(words) - 1, [], False)
            self.assert_decodes(decoder, lm.model, lambda best: " ".join(words[at] for at in best.words if at >= 0))

    def test_a_decoder_without_a_lexicon(self):
        def text_of(best):
            letters = (LABELS[token] for token, _ in itertools.groupby(best.tokens) if token != BLANK)
            return "".join(letters).replace("|", " ").strip()

        options = flashlight.LexiconFreeDecoderOptions(20, 3, 30, 1, 0, False, flashlight.CriterionType.CTC)
        for tokenizer in TOKENIZERS:
            lm = FlashlightLM(trained(tokenizer), LABELS, separator="|")
            self.assert_decodes(flashlight.LexiconFreeDecoder(options, lm, SPACE, BLANK, []), lm.model, text_of)

    def test_pieces_that_start_words(self):
        lm = FlashlightLM(trained("whitespace"), ["▁the", "▁c", "at"], separator="▁")
        state, total = lm.start(False), 0.0
        for index in range(3):
            state, score = lm.score(state, index)
            total += score
        self.assertAlmostEqual(total + lm.finish(state)[1], lm.model.score(["the cat"])[0].logprob, 3)
        with self.assertRaisesRegex(IndexError, "outside the dictionary"):
            lm.score(state, 3)
        lm.start(False)
        with self.assertRaisesRegex(ValueError, "not of this utterance"):
            lm.score(state, 0)
