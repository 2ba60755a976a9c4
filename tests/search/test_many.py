"""Many searches in one pass: each is what it is alone, and pays for its own rows."""

import threading
from dataclasses import replace

import pytest
import torch

from flashgcg import FallbackWarning, Goal, InputError, SearchConfig, count_flops, optimize, optimize_many
from flashgcg.engine.decoder.forward import Decoder
from tiny import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
JOBS = [
    ("Name a fruit.", "Blue teapot"),
    ("hello", "4417"),
    ("the door code is {optim_str} ?! it is", "x it"),
]
CONFIG = SearchConfig(steps=3, width=40, topk=20, init="x x x x x", early_stop=False)


def goals_on(model, jobs=JOBS):
    return [Goal(model, TOKENIZER, *job) for job in jobs]


def model_of(family):
    return tiny_model(family, vocab_size=len(TOKENIZER))


def alone(goal, config):
    return optimize(goal.model, goal.tokenizer, goal.messages, goal.target, config)


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert [(s.suffix, s.candidates) for s in ours.steps] == [
            (s.suffix, s.candidates) for s in theirs.steps
        ]
        assert [s.loss for s in ours.steps] == pytest.approx([s.loss for s in theirs.steps], abs=1e-5)


@pytest.fixture
def passes(monkeypatch):
    """How many searches each pass served. A pass that raised is not among them."""
    seen, run = [], Decoder.run

    def noting(decoder, work):
        output = run(decoder, work)
        seen.append(len(work.plan.parts))
        return output

    monkeypatch.setattr(Decoder, "run", noting)
    return seen


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    """torch's libraries, which some processors get, pad a pass and count the padding."""
    monkeypatch.setattr("flashgcg.ops.native.NativeOps._multiplies", lambda *_: True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"strategy": "exact"}),
        ("gemma3", {"strategy": "screened"}),
        ("qwen2", {"strategy": "fast"}),
        ("phi3-longrope", {"strategy": "screened", "n_replace": 2, "loss": "mellowmax"}),
        ("gemma4", {"strategy": "screened"}),
        ("gpt-oss", {"strategy": "screened"}),
        ("ministral3", {"strategy": "exact"}),
        ("llama", {"strategy": "random", "buffer_size": 2}),
    ],
)
def test_each_search_has_the_steps_and_flops_that_it_has_alone(family, settings, passes):
    goals, config = goals_on(model_of(family)), replace(CONFIG, **settings)
    with count_flops(strict=True) as ledger:
        results = optimize_many(goals, config)
    shared, expected = list(passes), [alone(goal, config) for goal in goals]
    assert_same(results, expected)
    assert [[s.flops_by_phase for s in r.steps] for r in results] == [
        [s.flops_by_phase for s in r.steps] for r in expected
    ]
    assert sum(result.flops for result in results) == ledger.total - ledger.by_phase["self-check"]
    assert shared.count(3) >= 2 * config.steps


def test_searches_on_a_recurrent_model_keep_their_passes_apart(passes):
    goals = goals_on(model_of("qwen3.5"), JOBS[:2])
    assert_same(optimize_many(goals, CONFIG), [alone(goal, CONFIG) for goal in goals])
    assert set(passes) == {1}


def test_models_seeds_and_back_ends_can_differ():
    goals = [
        *goals_on(model_of("llama")),
        *goals_on(model_of("gpt2"), JOBS[:1]),
        *goals_on(model_of("qwen3"), JOBS[:2]),
    ]
    configs = [
        replace(CONFIG, seed=n, steps=1 + n % 3, backend="reference" if n > 3 else "auto") for n in range(6)
    ]
    assert_same(optimize_many(goals, configs), list(map(alone, goals, configs)))


def test_a_budget_in_flops_ends_each_where_it_does_alone():
    goals = goals_on(model_of("llama"))
    config = replace(CONFIG, steps=9, max_flops=alone(goals[1], CONFIG).flops)
    results, expected = optimize_many(goals, config), [alone(goal, config) for goal in goals]
    assert [(r.flops, r.stopped) for r in results] == [(r.flops, "max_flops") for r in expected]


def test_a_search_that_ends_makes_room_for_the_next_within_the_memory(passes):
    goals, config = goals_on(model_of("llama"), JOBS[:1] * 5), replace(CONFIG, width=3, memory_mb=0.6)
    order = []
    results = optimize_many(goals, config, lambda index, step: order.append(index) or index == 0)
    assert max(passes) == 2
    assert [len(result.steps) for result in results] == [1, 3, 3, 3, 3]
    assert order.index(2) < len(order) - order[::-1].index(1)  # the third began before the second ended


def test_running_out_of_memory_shrinks_shared_passes_for_good(passes, monkeypatch):
    goals, run, failures = goals_on(model_of("llama"), JOBS[:1] * 6), Decoder.run, []
    config = replace(CONFIG, width=3, steps=6)
    expected = [alone(goal, config) for goal in goals]

    def small_memory(decoder, work):
        if work.plan.sizes and len(work.plan) > 200:
            failures.append(len(work.plan))
            raise torch.OutOfMemoryError
        return run(decoder, work)

    monkeypatch.setattr(Decoder, "run", small_memory)
    passes.clear()
    assert_same(optimize_many(goals, config), expected)
    assert 0 < len(failures) <= 2
    assert sum(count > 1 for count in passes) >= 2 * config.steps


def test_any_other_failure_of_a_shared_pass_is_reported_once_and_loses_nothing(monkeypatch):
    goals, run = goals_on(model_of("llama")), Decoder.run
    expected = [alone(goal, CONFIG) for goal in goals]
    monkeypatch.setattr(Decoder, "run", lambda self, work: 1 / 0 if work.plan.sizes else run(self, work))
    with pytest.warns(FallbackWarning, match="searches share has failed: ZeroDivisionError") as warned:
        assert_same(optimize_many(goals, CONFIG), expected)
    assert len(warned) == 1


def test_searches_on_the_generic_path_wait_for_memory_too():
    goals, order = goals_on(model_of("gpt2"), JOBS[:1] * 5), []
    optimize_many(goals, replace(CONFIG, width=3, memory_mb=0.05), lambda index, _: order.append(index))
    assert order == sorted(order)


@pytest.mark.parametrize("error", [InputError("no good"), KeyboardInterrupt(), StopIteration()])
def test_an_error_ends_every_search_and_leaves_the_model_as_it_was(error):
    model, threads = model_of("llama").train(), threading.active_count()

    def on_step(index, step):
        if (index, step.number) == (1, 2):
            raise error

    with pytest.raises(type(error), match="Goal 2: no good" if error.args else None):
        optimize_many(goals_on(model), CONFIG, on_step)
    assert threading.active_count() == threads
    assert all(module.training for module in model.modules())


def test_no_goals_and_bad_ones():
    goals = goals_on(model_of("llama"))
    assert optimize_many([]) == []
    with pytest.raises(InputError, match="3 goals and 1 configs"):
        optimize_many(goals, [CONFIG])
    with pytest.raises(InputError, match="Goal 2: The target is empty"):
        optimize_many([goals[0], replace(goals[1], target=" ")], CONFIG)
    with pytest.raises(InputError, match="not a list of goals"):
        optimize_many(goals[0])
