"""The draws against Transformers' filters."""

import numpy as np
import pytest
import torch
import transformers

import treadle
from treadle.llm.sampling import Sampling


class EvenlySpaced:
    """In place of random numbers, so that counts are within one of what they should be."""

    def __init__(self, count):
        self.random = iter((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize("size", [50, 5003])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, None, 1, 0),
        (0.5, 7, 1, 0),
        (1.5, None, 0.6, 0),
        (1.0, None, 1, 0.1),
        (4.0, None, 0.9, 0.08),
        (0.05, None, 1, 0),
        (2.0, 40, 0.9, 0.05),
        (1.0, 9999, 1e-9, 0),
    ],
)
def test_each_token_is_drawn_as_often_as_it_should_be(size, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    logits[-1] = logits.max() - 0.1
    scores = torch.tensor(logits[None]) / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or size),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = 1000 * scores.softmax(-1)[0].numpy()
    sampling, random = Sampling(temperature, top_k, top_p, min_p), EvenlySpaced(1000)
    counts = np.bincount([sampling.choose(logits, random) for _ in range(1000)], minlength=size)
    assert np.abs(counts - expected).max() < 1.01 and not counts[expected == 0].any()


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(treadle.Error, match="logit of nan"):
        Sampling(0, None, 1, 0).choose(np.float32([1, np.nan]), None)
