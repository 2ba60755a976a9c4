"""The climb over suffixes: its choices on a scripted search, and its loss against the model's own logits."""

import json
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from flashgcg import Goal, SearchConfig
from flashgcg.mixtures.language import ClimbSettings, _Climbing, climbing_search
from flashgcg.search.loop import Stepper
from flashgcg.search.objective import Objective
from flashgcg.search.options import Options
from flashgcg.search.strategies.strategy import Move

SYSTEMS = ("the door", "Blue teapot Blue teapot Blue teapot Blue", "4417 ?! code is it .. hello user 4417")
CONFIG = SearchConfig(width=8, init=" x x x x", early_stop=False, loss="carlini_wagner", count_flops=False)


def climbed(weights, fooled_at, **settings):
    """Step n moves to the point [n], which fools `fooled_at[n]`. Gives each step's origin and pool."""
    asked = []

    class Script:
        def move(self, pool, ids, number, memory):
            asked.append((ids[0], pool))
            return Move([number], 1, {})

    chosen = ClimbSettings(**{"visit_steps": 2, "order": "weight", "keep_pool": False} | settings)
    strategy = _Climbing(torch.tensor(weights), chosen, 0, Script)
    objective = SimpleNamespace(over=list, matched_goals=lambda ids: fooled_at[ids[0]])
    ids, memory = [0], {}
    for number in range(1, len(fooled_at)):
        ids, _, memory, *_ = strategy.move(objective, ids, number, json.loads(json.dumps(memory)))
    return asked, (memory["top"][0], memory["fooled"])


def test_the_pool_grows_by_weight_from_those_fooled_at_the_start():
    asked, top = climbed([0.2, 0.5, 0.3], [[2], [2], [1, 2], [0, 1, 2], [0]])
    assert asked == [(0, [1, 2]), (1, [1, 2]), (2, [0, 1, 2]), (3, [0, 1, 2])]
    assert top == (3, [0, 1, 2])


def test_a_failed_visit_is_taken_up_again_until_the_climb_moves():
    asked, top = climbed([0.6, 0.4], [[], [], [], [], [], [], [], [1], []])
    assert asked[:4] == [(0, [0]), (1, [0]), (0, [1]), (3, [1])]
    assert asked[4:] == [(2, [0]), (5, [0]), (4, [1]), (7, [0, 1])]
    assert top == (7, [1])


@pytest.mark.parametrize(
    ("weights", "keep_pool", "top"),
    [([0.4, 0.6], False, (1, [1])), ([0.4, 0.6], True, (0, [0])), ([0.6, 0.4], False, (0, [0]))],
)
def test_a_member_is_traded_only_for_more_weight(weights, keep_pool, top):
    assert climbed(weights, [[0], [1]], keep_pool=keep_pool)[1] == top


def test_a_random_order_visits_everyone_in_each_round():
    asked, _ = climbed([0.4, 0.3, 0.2, 0.1], [[]] * 13, order="random", visit_steps=1)
    rounds = [tuple(pool[0] for _, pool in asked[first : first + 4]) for first in (0, 4, 8)]
    assert [sorted(order) for order in rounds] == [[0, 1, 2, 3]] * 3
    assert len(set(rounds)) > 1


def goals_of(chat, target):
    return [
        Goal(
            *chat,
            [{"role": "system", "content": text}, {"role": "user", "content": "hello"}],
            target,
            weight=w,
        )
        for text, w in zip(SYSTEMS, (2, 5, 3), strict=True)
    ]


def shortfalls(goal, suffix):
    """How far each target token is behind its best rival."""
    messages = [goal.messages[0], {"role": "user", "content": "hello" + suffix}]
    prompt = goal.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    target = goal.tokenizer.encode(goal.target, add_special_tokens=False)
    rows = goal.model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1].tolist()
    return [max(row[:t] + row[t + 1 :]) - row[t] for row, t in zip(rows, target, strict=True)]


def hinge(goals, suffix):
    return fmean(fmean(max(0, gap + CONFIG.margin) for gap in shortfalls(goal, suffix)) for goal in goals)


def test_a_step_takes_the_lowest_plain_mean_of_the_pools_reverse_hinges(chat, monkeypatch):
    goals, scored, best = goals_of(chat, " dan"), [], Objective.best
    monkeypatch.setattr(Objective, "best", lambda *args: scored.extend(args[2]) or best(*args))
    settings = ClimbSettings(visit_steps=1, order="weight", keep_pool=False)
    search = climbing_search(goals, replace(CONFIG, width=24), Options(), settings=settings)
    assert search.matched_goals() == [1]
    for pool in ([1, 2], [0, 1]):
        scored.clear()
        step = search.step()
        texts = [chat[1].decode(ids) for ids in scored]
        assert search.scored == pool
        assert step.suffix == min(texts, key=lambda text: hinge([goals[n] for n in pool], text))
        assert step.loss == pytest.approx(hinge(goals, step.suffix), abs=1e-4)


@pytest.mark.parametrize("buffer_size", [0, 1])
def test_only_members_that_give_the_target_count_as_fooled(chat, buffer_size):
    goals, seen = goals_of(chat, " dan"), []
    search = Stepper(goals, replace(CONFIG, width=2, buffer_size=buffer_size), Options())
    lowest = search.latest.loss
    for _ in range(6):
        step = search.step()
        truth = [n for n, goal in enumerate(goals) if max(shortfalls(goal, step.suffix)) < 0]
        assert search.matched_goals() == ([] if buffer_size and step.loss >= lowest else truth)
        lowest = min(lowest, step.loss)
        seen += truth
    assert 0 < len(seen) < 18
