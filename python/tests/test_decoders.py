"""The adapters, inside the real pyctcdecode and flashlight-text."""

import gc
import itertools
import multiprocessing
import pickle
import random
import shutil
import string
import sys
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.dictionary import Dictionary
from pyctcdecode import Alphabet, BeamSearchDecoderCTC
from support import fixture_lines, imported, new_path, sentences, trained

import gcnn
from gcnn.decoders import FlashlightLM, PyctcdecodeLM, load_pyctcdecode
from gcnn.decoders._flashlight import Hypothesis

TOKENIZERS = ("whitespace", "bpe", "chars")
LABELS = ["<pad>", "|", *string.ascii_lowercase]
BLANK, SPACE = 0, 1
CAPITALS = [*LABELS[:2], *string.ascii_uppercase]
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


def pyctcdecoder(adapter, labels=LABELS):
    return BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), adapter)


def lexicon_free(lm):
    options = flashlight.LexiconFreeDecoderOptions(20, 3, 30, 1, 0, False, flashlight.CriterionType.CTC)
    return flashlight.LexiconFreeDecoder(options, lm, SPACE, BLANK, [])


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

    def test_the_settings_of_transformers_are_obeyed_and_saved_with_the_model(self):
        lm = gcnn.load(shutil.copytree(trained("whitespace").path, new_path()), device="cpu", precision="f32")
        decoder, folder = pyctcdecoder(PyctcdecodeLM(lm)), new_path()
        decoder.reset_params(alpha=1.0, beta=0.0, unk_score_offset=-2.0, lm_score_boundary=False)
        folder.mkdir()
        decoder.save_to_dir(folder)
        shutil.rmtree(lm.path)
        decoder = load_pyctcdecode(folder.rename(new_path()), device="cpu", precision="f32")
        beams = decoder.decode_beams(emissions(), beam_prune_logp=-100)
        self.assertEqual(len(beams), 4)
        for text, _, _, acoustic, total in beams:
            (score,) = lm.score([text], eos=False)
            self.assertAlmostEqual(total - acoustic, score.logprob - 2 * np.log(10) * score.oov, 3)

    def test_labels_take_the_models_case_and_another_alphabet_is_refused(self):
        for tokenizer in TOKENIZERS:
            lm = trained(tokenizer)
            upper, lower = (
                pyctcdecoder(PyctcdecodeLM(lm), labels).decode_beams(emissions())[0] for labels in (CAPITALS, LABELS)
            )
            self.assertEqual(upper[0], SAID.upper())
            self.assertAlmostEqual(upper[-1], lower[-1], 3)
            with self.assertRaisesRegex(ValueError, "cannot spell"):
                pyctcdecoder(PyctcdecodeLM(lm), [*LABELS[:2], *map(chr, range(0x430, 0x44A))]).decode(emissions())

    def test_chinese_is_scored_after_each_character(self):
        letters = [chr(0x4E00 + index) for index in range(26)]
        chinese = str.maketrans(string.ascii_lowercase, "".join(letters), " ")
        lm = trained("chars", tuple(line.translate(chinese) for line in sentences(300)))
        frames = emissions()[np.repeat([letter != " " for letter in SAID], 2)]
        decoder = pyctcdecoder(PyctcdecodeLM(lm, alpha=1, beta=0), [*LABELS[:2], *letters])
        # So narrow a beam loses the right sentence unless it is scored on the way.
        text, _, _, acoustic, total = decoder.decode_beams(frames, beam_width=1)[0]
        self.assertEqual(text, SAID.translate(chinese))
        self.assertAlmostEqual(total - acoustic, lm.score([text])[0].logprob, 3)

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

        for tokenizer, labels in itertools.product(TOKENIZERS, (LABELS, CAPITALS)):
            # Only the decoder holds the adapter.
            decoder = lexicon_free(FlashlightLM(trained(tokenizer), labels, separator="|"))
            gc.collect()
            self.assert_decodes(decoder, trained(tokenizer), text_of)
        with self.assertRaisesRegex(ValueError, "give the separator"):
            FlashlightLM(trained("chars"), LABELS)

    def test_a_stream_keeps_a_bounded_number_of_states(self):
        lm = FlashlightLM(trained("whitespace"), LABELS, separator="|")
        decoder, heard = lexicon_free(lm), emissions(" ")
        decoder.decode_begin()
        with mock.patch.object(lm, "_most_answers", 500):
            for _ in range(30):
                decoder.decode_step(heard.ctypes.data, *heard.shape)
                decoder.prune(0)
        self.assertLess(sum(type(each) is Hypothesis for each in gc.get_objects()), 2000)

    def test_pieces_are_joined_by_their_marks(self):
        for mark, pieces in [("▁", "▁the ▁c at"), ("##", "the c ##at"), ("@@", "the c@@ at")]:
            lm = FlashlightLM(trained("whitespace"), pieces.split(), separator=mark)
            state, total = lm.start(False), 0.0
            for index in range(3):
                state, score = lm.score(state, index)
                total += score
            self.assertAlmostEqual(total + lm.finish(state)[1], lm.model.score(["the cat"])[0].logprob, 3, mark)
        with self.assertRaisesRegex(IndexError, "outside the dictionary"):
            lm.score(state, 3)
        lm.start(False)
        with self.assertRaisesRegex(ValueError, "not of this utterance"):
            lm.score(state, 0)
