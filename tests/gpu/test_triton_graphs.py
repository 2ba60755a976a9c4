"""Padded passes, and the CUDA graphs that replay them."""

from dataclasses import replace

import pytest
import torch
from on_device import DEVICE
from small_job import BASE, CANDIDATES, FIXED, needs_gpu

from flashgcg import FallbackWarning, SearchConfig, optimize
from flashgcg.engine.batching.graphs import Graph
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.scorer import Engine
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.counting import count_flops
from flashgcg.models.forward import Forward
from tiny import tiny_model, tiny_tokenizer

pytest.importorskip("triton")

from flashgcg.ops.triton import TritonOps


def test_padding_changes_no_result_and_is_not_counted(short_self_check):
    model, job = (
        tiny_model("mistral", num_hidden_layers=1).to(DEVICE),
        TokenLayout(*(ids.to(DEVICE) for ids in FIXED)),
    )
    batch, found = (BASE.to(DEVICE), CANDIDATES[:3].to(DEVICE)), []
    for rows in (0, 99):
        engine = Engine(Forward(model), job, "triton", None, Tuning(padded_rows=rows))
        engine.gradient(batch[0])
        with count_flops() as ledger:
            estimates = engine.screen(*batch, 2)
        found.append((estimates, engine.losses(*batch), ledger.total))
    torch.testing.assert_close(found[0], found[1], atol=1e-5, rtol=0)


def graphed_search(**settings):
    tokenizer = tiny_tokenizer()
    model = tiny_model("gemma3", vocab_size=len(tokenizer)).to(DEVICE)
    config = SearchConfig(
        steps=10, width=40, init="x x x x", early_stop=False, strategy="screened", backend="triton"
    )
    return lambda: (
        optimize(model, tokenizer, "Name a fruit", "Blue teapot", replace(config, **settings)).steps
    )


def billed(step):
    return (
        step.suffix,
        step.loss,
        {phase: n for phase, n in step.flops_by_phase.items() if phase != "self-check"},
    )


@needs_gpu
def test_replayed_graphs_give_and_bill_what_plain_launches_do(monkeypatch):
    search, replays, replay = graphed_search(), [], Graph._replay
    monkeypatch.setattr(Graph, "_replay", lambda graph: replays.append(graph) or replay(graph))
    replayed = search()
    assert len(set(replays)) >= 4  # the base forward and back, screens and leaders
    monkeypatch.setattr("flashgcg.engine.batching.graphs._PLAIN_CALLS", 99)
    assert list(map(billed, replayed)) == list(map(billed, search()))


@needs_gpu
@pytest.mark.parametrize("fault", ["cannot be captured", "replays wrongly"])
def test_a_bad_graph_gives_a_warning_and_the_same_steps(monkeypatch, fault):
    search, add_norm = graphed_search(), TritonOps.add_norm
    expected = search()

    def faulty(*call):
        if torch.cuda.is_current_stream_capturing() and fault == "cannot be captured":
            raise RuntimeError("operation not permitted when stream is capturing")
        return add_norm(*call) * (2 if torch.cuda.is_current_stream_capturing() else 1)

    monkeypatch.setattr(TritonOps, "add_norm", faulty)
    with pytest.warns(FallbackWarning, match="CUDA graph"):
        assert list(map(billed, search())) == list(map(billed, expected))
