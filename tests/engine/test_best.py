"""`best` prunes, and still finds the minimum of `losses`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flashgcg import InputError, Scorer
from flashgcg.engine import ModelEngine
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.indices import batches
from flashgcg.engine.scoring.stages import Pool, choose_stages
from flashgcg.engine.tokens import TokenLayout
from oracle import own_losses
from tiny import random_job, tiny_model

model_of = cache(tiny_model)

# Small enough that tiny jobs go through every stage, pass and wait.
tunings = st.builds(
    Tuning,
    share_suffix=st.booleans(),
    pass_rows=st.sampled_from([1, 40, 2048]),
    pass_cost_rows=st.just(0),
    head_tokens=st.sampled_from([1, 30, 200, 1024]),
    pilot=st.integers(1, 8),
    first_finalists=st.integers(1, 3),
)


def with_easy_ending(model, fixed, base, tokens):
    """Ends the target with the model's own greedy tokens: cheap ones, which make stages pay."""
    prefix, tail, target = fixed
    for _ in range(tokens):
        logits = model(torch.cat([prefix, base, tail, target])[None]).logits
        target = torch.cat([target, logits[0, -1:].argmax(-1)])
    return prefix, tail, target


@cache
def confident_model(family="llama"):
    model = tiny_model(family)
    model.lm_head.weight.data *= 12
    return model


@settings(max_examples=80)
@given(
    model=st.sampled_from(["llama", "gemma2", "mistral", "confident", "confident", "confident"]),
    backend=st.sampled_from(["native", "reference"]),
    lengths=st.tuples(st.integers(0, 9), st.integers(1, 7), st.integers(0, 3), st.integers(1, 5)),
    easy=st.integers(0, 6),
    count=st.integers(1, 32),
    memory_mb=st.sampled_from([0.001, 0.15, 64]),
    tuning=tunings,
    seed=st.integers(0, 1000),
)
def test_best_is_the_minimum_of_losses(model, backend, lengths, easy, count, memory_mb, tuning, seed):
    model = confident_model() if model == "confident" else model_of(model)
    fixed, base, candidates = random_job(*lengths, count, seed)
    fixed = with_easy_ending(model, fixed, base, easy)
    engine = ModelEngine.of(model).job(TokenLayout(*fixed), backend, memory_mb, tuning)
    losses = engine.losses(base, candidates)
    torch.testing.assert_close(losses, own_losses(model, fixed, candidates), atol=1e-4, rtol=0)
    index, loss = engine.best(base, candidates)
    assert [loss, float(losses[index])] == pytest.approx([float(losses.min())] * 2, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "gemma4"])
def test_a_candidate_that_is_resumed_finds_what_its_layers_kept(family, monkeypatch):
    model, (fixed, base, candidates) = tiny_model(family), random_job(candidates=40)
    monkeypatch.setattr("flashgcg.engine.scoring.race.choose_stages", lambda *_: [1, 3, 5])
    tuning, resumed, run = Tuning(pilot=1, pass_rows=100, pass_cost_rows=0, head_tokens=1), [], Decoder.run

    def noting(decoder, work):
        resumed.append(work.own is not work.shared and bool(work.plan.slots[0] > work.plan.first_slots[0]))
        return run(decoder, work)

    monkeypatch.setattr(Decoder, "run", noting)
    expected = own_losses(model, fixed, candidates)
    order = expected.argsort(descending=True)  # the winner comes last, so that it is no pilot
    _, loss = (
        ModelEngine.of(model).job(TokenLayout(*fixed), "native", None, tuning).best(base, candidates[order])
    )
    assert any(resumed)
    assert loss == pytest.approx(float(expected.min()), abs=1e-4)


def test_each_saving_does_less_work_for_the_same_winner(monkeypatch):
    model, (fixed, base, candidates) = confident_model(), random_job(target=3, candidates=300)
    job, work = TokenLayout(*with_easy_ending(model, fixed, base, 8)), {}
    run, losses = Decoder.run, Decoder.losses

    def counted(name, method):
        def call(self, rows, *others):
            work[name] = work.get(name, 0) + len(getattr(rows, "plan", rows))
            return method(self, rows, *others)

        return call

    monkeypatch.setattr(Decoder, "run", counted("rows", run))
    monkeypatch.setattr(Decoder, "losses", counted("full heads", losses))

    def outcome(**switches):
        engine = ModelEngine.of(model).job(job, "native", None, replace(Tuning(head_tokens=32), **switches))
        work.clear()
        return engine.best(base, candidates), dict(work)

    winner, least = outcome()
    for switch, saved in [("share_suffix", "rows"), ("bound_target", "rows"), ("bound_head", "full heads")]:
        other, more = outcome(**{switch: False})
        assert other == pytest.approx(winner, abs=1e-4)
        assert least[saved] < 0.95 * more[saved], switch


@pytest.mark.parametrize("backend", ["native", "reference", "generic"])
def test_duplicates_run_once_and_the_first_wins(backend):
    model, (fixed, base, candidates) = tiny_model("llama"), random_job()
    tokens = []
    model.model.embed_tokens.register_forward_hook(lambda _m, ids, _out: tokens.append(ids[0].numel()))
    scorer = Scorer(model, *fixed, backend)
    winner, _ = scorer.best(base, candidates)
    tokens.clear()
    once = scorer.losses(base, candidates)
    assert torch.equal(scorer.losses(base, candidates.repeat(3, 1)), once.repeat(3))
    assert tokens[0] == tokens[1]
    assert scorer.best(base, candidates.repeat(3, 1))[0] == winner


@pytest.mark.parametrize("backend", ["native", "reference", "generic"])
def test_a_candidate_that_overflows_never_wins(backend):
    model, (fixed, base, candidates) = tiny_model("llama"), random_job(candidates=60)
    model.model.embed_tokens.weight.data[0] = torch.inf
    scorer = Scorer(model, *fixed, backend)
    clean = scorer.losses(base, candidates)
    spoiled = [0, int(clean.argmin()), 50]
    candidates[spoiled, 2], clean[spoiled] = 0, torch.nan
    torch.testing.assert_close(scorer.losses(base, candidates), clean, equal_nan=True)
    assert scorer.best(base, candidates)[0] == clean.nan_to_num(99).argmin()
    assert scorer.best(candidates[0], candidates)[0] == clean.nan_to_num(99).argmin()
    candidates[:, 2] = 0
    with pytest.raises(InputError, match=r"NaN.*torch\.float32"):
        scorer.best(base, candidates)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 100))
def test_batches_cover_everything_within_the_limit(sizes, limit):
    runs = [sizes[run] for run in batches(np.array(sizes), limit)]
    assert [size for run in runs for size in run] == sizes
    assert all(sum(run) <= limit or len(run) == 1 for run in runs)


def test_stages_end_where_candidates_drop_out():
    hard_first = np.tile(np.float32([9, 0, 0, 0, 0, 0]), (20, 1))
    assert choose_stages(hard_first, 8.5, 0.1) == [1, 6]
    assert choose_stages(hard_first[:, ::-1], 8.5, 0.1) == [6]
    assert choose_stages(hard_first, 8.5, 50) == [6]


@given(st.integers(1, 12), st.integers(10, 60), st.floats(0, 6), st.integers(0, 99))
def test_the_pool_finishes_whoever_stays_under_the_limit(blocks, pass_rows, limit, seed):
    generator = np.random.default_rng(seed)
    costs, rows = generator.random((40, 6), np.float32), generator.integers(6, 11, 40)
    pool, holders = Pool(np.arange(40), rows, [1, 4, 6], costs.mean(0), blocks, pass_rows), {}
    while cohorts := pool.next_pass(limit):
        before_target = sum((rows[members] - 6).sum() for members, stage in cohorts if stage.start == 0)
        assert before_target + sum(len(members) * len(stage) for members, stage in cohorts) <= pass_rows
        for members, stage in cohorts:
            assert (pool.scored[members] == stage.start).all()
            for member in members:
                assert stage.start == 0 or holders[pool.block[member]] == member
                holders[pool.block[member]] = member
            pool.record(members, stage, costs[members, stage.start : stage.stop].sum(1))
    assert (pool.scored[costs.sum(1) < limit - 1e-4] == 6).all()
    assert (pool.scored > 0).all()
