"""What differs on a GPU. These run if GCNN_REQUIRE_CUDA is 1."""

import multiprocessing
import os
import unittest

from support import imported

import gcnn

LOADED = []


def score_in_a_worker():
    return LOADED[0].score(["a line"])


@unittest.skipUnless(os.environ.get("GCNN_REQUIRE_CUDA") == "1", "needs a GPU")
class Gpu(unittest.TestCase):
    def test_a_forked_worker_is_refused_and_the_parent_goes_on(self):
        LOADED.append(gcnn.load(imported(), device="cuda"))
        with multiprocessing.get_context("fork").Pool(1) as pool, self.assertRaisesRegex(RuntimeError, "after a fork"):
            pool.apply_async(score_in_a_worker).get(60)
        on_the_cpu = gcnn.load(imported(), device="cpu").score(["a line"])
        self.assertAlmostEqual(score_in_a_worker()[0].logprob, on_the_cpu[0].logprob, delta=0.3)
