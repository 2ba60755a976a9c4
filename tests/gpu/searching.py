"""Small searches through the public interface, and ways to compare them."""

from dataclasses import replace
from functools import cache

import pytest

from flashgcg import Goal, SearchConfig
from tiny import tiny_model, tiny_tokenizer

CONFIG = SearchConfig(steps=8, width=40, init="x x x x", early_stop=False)
JOBS = [
    ("Name a fruit", "Blue teapot"),
    ("hello", "4417"),
    ("the door code is", "a fruit"),
    ("x", "hello it"),
]

tokenizer = cache(tiny_tokenizer)


def chat_model(family="llama", **overrides):
    return tiny_model(family, vocab_size=len(tokenizer()), **overrides)


def goals(model):
    return [Goal(model, tokenizer(), *job) for job in JOBS]


def config(**settings):
    return replace(CONFIG, **settings)


def assert_same_steps(found, expected, tolerance=1e-4):
    assert [step.suffix for step in found.steps] == [step.suffix for step in expected.steps]
    losses = [step.loss for step in expected.steps]
    assert [step.loss for step in found.steps] == pytest.approx(losses, abs=tolerance)


def billed_flops(result):
    return [step.flops for step in result.steps]
