"""The results of the engine on Triton and CUDA kernels."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from on_device import DEVICE
from small_job import (
    BASE,
    CANDIDATES,
    FIXED,
    TOLERANCE,
    assert_right,
    needs_gpu,
    small_model,
    triton_job,
    unchecked_runner,
)
from torch._subclasses import FakeTensor, FakeTensorMode

from flashgcg import Goal, Scorer, SearchConfig, optimize, optimize_many
from flashgcg.engine.architecture import model as architectures
from flashgcg.engine.batching.requests import PassKind
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.decoder.passes import Screen
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.audit import audit, witness_for
from flashgcg.ops.operands import Plan, Windows, span_table, window_lines
from oracle import own_gradient, own_losses, own_screen
from tiny import VOCABULARY, random_job, tiny_model, tiny_tokenizer

pytest.importorskip("triton")

from flashgcg.ops.triton import TritonOps

SOME_FAMILIES = [("gemma2", torch.float32), ("gemma3", torch.float16), ("phi3", torch.float32)]
SOME_FAMILIES += [("gpt-oss", torch.float32), ("olmo3", torch.float32)]


@pytest.mark.parametrize(("family", "dtype"), SOME_FAMILIES)
def test_losses_and_gradients_are_the_models_own(short_self_check, family, dtype):
    model, wide = (tiny_model(family, dtype, attn_implementation="eager") for _ in range(2))
    expected, estimates = (
        own_gradient(wide.float(), FIXED, BASE),
        own_screen(wide, FIXED, BASE, CANDIDATES, 2),
    )
    scorer = Scorer(model.to(DEVICE), *FIXED, "triton")
    assert_right(scorer, model, CANDIDATES[:4])
    assert (scorer.gradient(BASE).cpu() - expected).norm() < 5 * TOLERANCE[dtype] * expected.norm()
    torch.testing.assert_close(
        scorer.screen(BASE, CANDIDATES).cpu(), estimates, atol=TOLERANCE[dtype], rtol=0
    )


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "fast", "steps": 1}, {"loss": "mellowmax", "steps": 1}]
)
def test_a_whole_search_gives_the_reference_paths_steps(request, settings):
    if settings:
        request.getfixturevalue("short_self_check")
    tokenizer = tiny_tokenizer()
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=2).to(DEVICE)
    config = replace(SearchConfig(steps=2, width=6, topk=8, init="x x x x", early_stop=False), **settings)
    ours, reference = (
        optimize(model, tokenizer, "Name a fruit", "Blue teapot", replace(config, backend=backend))
        for backend in ("triton", "reference")
    )
    assert (ours.backend, ours.uncounted) == ("triton", [])
    assert [step.suffix for step in ours.steps] == [step.suffix for step in reference.steps]
    assert [step.loss for step in ours.steps] == pytest.approx([s.loss for s in reference.steps], abs=1e-4)


def test_the_fused_ranking_is_the_gradients(short_self_check):
    model, banned = tiny_model("gemma3").to(DEVICE), torch.rand(VOCABULARY, device=DEVICE) < 0.5
    gradient, top = triton_job(model).ranked_gradient(BASE.to(DEVICE), banned, 3)
    torch.testing.assert_close(gradient.cpu(), own_gradient(model.cpu(), FIXED, BASE), atol=1e-4, rtol=1e-3)
    assert torch.equal(top, gradient.masked_fill(banned, torch.inf).topk(3, largest=False).indices)


@needs_gpu
@pytest.mark.parametrize("index", range(min(2, torch.cuda.device_count())))
def test_work_follows_the_callers_stream_and_the_models_device_and_repeats_exactly(index):
    device, model = torch.device("cuda", index), tiny_model("llama")
    _, _, candidates = random_job(candidates=3000)
    expected = own_losses(model, FIXED, candidates)
    scorer, stream = Scorer(model.to(device), *FIXED, "triton"), torch.cuda.Stream(device)
    first = scorer.losses(BASE, candidates).cpu()
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=0)
    for _ in range(10):
        with torch.cuda.stream(stream), torch.cuda.device(0):
            assert torch.equal(scorer.losses(BASE, candidates).cpu(), first)


@needs_gpu
def test_the_profiler_sees_no_product_that_the_ledger_lacks():
    scorer = Scorer(small_model(), *FIXED, "triton")
    report = audit(lambda: (scorer.gradient(BASE), scorer.best(BASE, CANDIDATES)), witness_for(DEVICE))
    assert report.passed, report
    assert not report.unseen_flops


def test_searches_that_share_passes_take_the_steps_that_they_take_alone(short_self_check, shared_passes):
    tokenizer = tiny_tokenizer()
    model = tiny_model("mistral", vocab_size=len(tokenizer), num_hidden_layers=2).to(DEVICE)
    jobs = [("Name a fruit", "Blue"), ("hello", "4417")]
    config = SearchConfig(steps=1, width=14, topk=99, init="x x", early_stop=False, strategy="screened")
    together = optimize_many(
        [Goal(model, tokenizer, *job) for job in jobs], replace(config, backend="triton")
    )
    assert {"ForwardRequest", "BackwardRequest"} <= {kind for kind, _ in shared_passes}
    alone = [optimize(model, tokenizer, *job, replace(config, backend="reference")) for job in jobs]
    assert [(r.suffix, r.loss) for r in together] == [
        (r.suffix, pytest.approx(r.loss, abs=1e-4)) for r in alone
    ]


def test_a_spread_model_launches_each_kernel_where_its_operands_are(monkeypatch):
    """On fake tensors, which have no values and refuse to mix devices. A launch checks its own operands."""
    first, second = torch.device("meta", 0), torch.device("meta", 1)
    used = set()
    monkeypatch.setattr(TritonOps, "_start", lambda ops, *_: used.add(ops.device))
    monkeypatch.setattr(
        "flashgcg.ops.triton.launcher.empty", lambda *shape, **where: torch.empty(shape, **where)
    )
    monkeypatch.setattr(
        "flashgcg.engine.decoder.forward.load_ops", lambda _name, device, _dtype: TritonOps(device)
    )
    borrowed = SimpleNamespace(Linear=torch.nn.Linear, Parameter=FakeTensor)  # or every weight is called
    monkeypatch.setattr("flashgcg.engine.architecture.borrowing.nn", borrowed)
    model, fake = tiny_model("gemma3"), FakeTensorMode(allow_non_fake_inputs=True)
    spans = span_table(candidates=0, splits=2, begins=2, ends=4, first_slots=0)
    windows = window_lines(own_slots=0, lengths=2, base_slots=11, later_rows=4, end_rows=13)

    with fake:
        for name, module in model.named_modules():
            device = second if name.startswith(("model.layers.2", "model.norm", "lm_head")) else first
            for key, weight in module.named_parameters(recurse=False):
                setattr(module, key, torch.nn.Parameter(torch.empty(weight.shape, device=device)))
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, torch.empty(buffer.shape, device=device))

        def packed(_ops, tokens, _spans, _origin, rows):
            return Plan(torch.empty(6, rows, dtype=torch.int64, device=tokens.device), np.arange(rows))

        monkeypatch.setattr(TritonOps, "pack_rows", packed)
        decoder = Decoder(architectures.read_architecture(model), TritonOps(first))
        job = TokenLayout(*(torch.empty(len(ids), dtype=torch.int64, device=first) for ids in FIXED))
        runner = unchecked_runner(decoder, job)
        base = torch.empty(len(BASE), dtype=torch.int64, device=first)
        runner.rebase(base, BASE.tolist(), traced=True)
        gradients = runner.gradients(None)
        screen = Screen(gradients.sensitivities, Windows(runner.on_device(windows), windows))
        states, changes, *_ = runner.run_spans(
            PassKind.SCREEN, job.bodies(base[None]), spans, np.arange(1), screen=screen
        )
        losses, bounds = decoder.row_losses(states, base[:1]), decoder.bounds(states[None], base[None])
        caches = {part.device: len(part) for part in runner.pool(1).parts}
    assert {each.device for each in (gradients.to_embeddings, states, changes, losses, bounds)} == {first}
    assert used == {first, second}
    assert caches == {first: 2, second: 1}
