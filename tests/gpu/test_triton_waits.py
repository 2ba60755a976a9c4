"""How often the engine on Triton waits for the device."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from on_device import DEVICE, ON_GPU, waits_on_gpu
from small_job import BASE, CANDIDATES, FIXED, expected_losses, needs_extension, triton_job, unchecked_runner
from torch.overrides import TorchFunctionMode

from flashgcg import Search, SearchConfig
from flashgcg.engine.architecture import model as architectures
from flashgcg.engine.batching.tuning import Tuning
from flashgcg.engine.decoder.forward import Decoder
from flashgcg.engine.scoring.runner import Candidates, PackedRunner
from flashgcg.engine.scoring.stages import Cohort
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.counting import count_flops
from tiny import random_job, tiny_model, tiny_tokenizer

pytest.importorskip("triton")

from flashgcg.ops.triton import TritonOps


@contextmanager
def counted_waits():
    """On a GPU torch reports them. On the CPU, they are the calls that would bring a value to the host."""
    waits = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("cpu", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__"):
                waits.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with waits_on_gpu() if ON_GPU else Reads() as reported:
        yield reported if ON_GPU else waits


@needs_extension
def test_the_staged_race_finds_the_winner_with_two_waits_a_pass(short_self_check, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=2)
    model.lm_head.weight.data *= 12
    (prefix, tail, target), base, candidates = random_job(suffix=3, tail=1, target=2, candidates=30)
    for _ in range(4):  # the model's own tokens cost little, which makes stages pay
        target = torch.cat(
            [target, model(torch.cat([prefix, base, tail, target])[None]).logits[0, -1:].argmax(-1)]
        )
    passes, run_pass = [], PackedRunner.run_pass
    tuning = replace(Tuning.for_device("cuda"), pilot=6, pass_cost_rows=5)
    job = triton_job(model.to(DEVICE), tuning, (prefix, tail, target))
    base, candidates = base.to(DEVICE), candidates.to(DEVICE)
    job.logits(base)
    monkeypatch.setattr(PackedRunner, "run_pass", lambda *call: passes.append(call[2]) or run_pass(*call))
    with counted_waits() as waits:
        index, loss = job.best(base, candidates)
    expected = expected_losses(model, candidates, (prefix, tail, target))
    assert [loss, float(expected[index])] == pytest.approx([float(expected.min())] * 2, abs=1e-4)
    assert any(cohort.stage.start > 0 for cohorts in passes for cohort in cohorts)
    assert len(passes) <= 4
    assert len(passes) < len(waits) <= 3 + 2 * len(passes)


@needs_extension
@pytest.mark.parametrize(("strategy", "most"), [("exact", 18), ("screened", 24)])
def test_a_step_waits_for_the_device_a_few_times(short_self_check, strategy, most):
    tokenizer = tiny_tokenizer()
    model = tiny_model("llama-one-layer", vocab_size=len(tokenizer)).to(DEVICE)
    config = SearchConfig(width=19, init="x x", early_stop=False, strategy=strategy, backend="triton")
    search = Search(model, tokenizer, "Name a fruit", "Blue", config)
    with counted_waits() as waits:
        search.step()
    assert 0 < len(waits) <= most + 8 * (not ON_GPU), waits  # on a CPU, reading the host's tensors counts too


def test_a_pass_never_reads_the_device(monkeypatch):
    """On the meta device, where there is nothing to read and any wait would raise."""
    monkeypatch.setattr(architectures, "unpacked_reason", lambda _: None)
    monkeypatch.setattr(TritonOps, "_start", lambda *_: None)
    meta = torch.device("meta")
    decoder = Decoder(architectures.read_architecture(tiny_model("gemma3").to(meta)), TritonOps(meta))
    job = TokenLayout(*(ids.to(meta) for ids in FIXED))
    runner = unchecked_runner(decoder, job)
    runner.rebase(BASE.to(meta), BASE.tolist(), traced=True)
    candidates = Candidates(job.bodies(CANDIDATES.to(meta)), np.arange(8) % 6)
    cohorts = [Cohort(np.arange(5), range(2)), Cohort(np.arange(5, 8), range(2, 5))]
    with count_flops(strict=True) as ledger:
        _, states = runner.run_pass(candidates, cohorts, 13 * np.arange(8), runner.pool(104))
        assert decoder.losses(states, job.target[2:]).shape == (3, 3)
        assert runner.gradients(None).to_embeddings.shape == (13, 48)
    assert ledger.by_kernel["triton::attention"] > 0
