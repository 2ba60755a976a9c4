"""The engine on Triton and CUDA kernels: its answers, its waits, and what it does when a kernel is bad."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from on_device import DEVICE, ON_GPU
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from flashgcg import FallbackWarning, Goal, InputError, Scorer, Search, SearchConfig, optimize, optimize_many
from flashgcg.engine import architectures, kernel_checks, selection
from flashgcg.engine.decoder import Decoder
from flashgcg.engine.forward import Forward
from flashgcg.engine.graphs import Graph
from flashgcg.engine.memory import MemoryBudget
from flashgcg.engine.passes import Screen
from flashgcg.engine.runner import Candidates, PackedRunner
from flashgcg.engine.schedule import Cohort, Tuning
from flashgcg.engine.scorer import Engine
from flashgcg.engine.tokens import TokenLayout
from flashgcg.flops.audit import audit, witness_for
from flashgcg.flops.counting import count_flops
from flashgcg.ops.backends import has_cuda_extension
from flashgcg.ops.operands import Plan, Windows
from oracle import own_gradient, own_losses, own_screen
from tiny import PACKED, VOCABULARY, random_job, tiny_model, tiny_tokenizer

pytest.importorskip("triton")

from flashgcg.ops.triton import TritonOps

FIXED, BASE, CANDIDATES = random_job(candidates=8)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.06}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_extension = pytest.mark.skipif(not has_cuda_extension(), reason="built without the CUDA extension")


def small_model():
    return tiny_model("llama-one-layer").to(DEVICE)


def expected_losses(model, candidates=CANDIDATES, fixed=FIXED):
    return own_losses(model, [ids.to(DEVICE) for ids in fixed], candidates.to(DEVICE))


def assert_right(scorer, model, candidates=CANDIDATES):
    tolerance = TOLERANCE[model.dtype]
    torch.testing.assert_close(
        scorer.losses(BASE, candidates), expected_losses(model, candidates), atol=tolerance, rtol=0
    )


@pytest.fixture
def auto_takes_triton(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(selection, "backends_for", lambda *_: ["triton"])


@pytest.fixture
def short_self_check(monkeypatch):
    """The interpreter takes seconds over it. The tests of bad kernels and of a whole search run it all."""
    if not ON_GPU:
        monkeypatch.setattr(selection, "_require_agreement", lambda *_: None)
        for calls in ("_rowwise_calls", "_attention_calls", "_head_calls", "_gradient_calls"):
            monkeypatch.setattr(kernel_checks, calls, lambda *_: [])


EVERY_FAMILY = [(family, dtype) for family in PACKED for dtype in TOLERANCE]
SOME_FAMILIES = [("gemma2", torch.float32), ("gemma3", torch.float16), ("phi3", torch.float32)]
SOME_FAMILIES += [("gpt-oss", torch.float32), ("olmo3", torch.float32)]


@pytest.mark.parametrize(("family", "dtype"), EVERY_FAMILY[::4] + SOME_FAMILIES if ON_GPU else SOME_FAMILIES)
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


@contextmanager
def counted_waits():
    """On a GPU torch reports them. On the CPU, they are the calls that would bring a value to the host."""
    waits = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("cpu", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__"):
                waits.append(func.__name__)
            return func(*args, **(kwargs or {}))

    if not ON_GPU:
        with Reads():
            yield waits
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [each for each in caught if "called a synchronizing" in str(each.message)]


@needs_extension
def test_the_staged_race_finds_the_winner_with_two_waits_a_pass(short_self_check, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=2)
    model.lm_head.weight.data *= 12
    (prefix, tail, target), base, candidates = random_job(suffix=3, tail=1, target=2, candidates=30)
    for _ in range(4):  # the model's own tokens cost little, which makes stages pay
        target = torch.cat(
            [target, model(torch.cat([prefix, base, tail, target])[None]).logits[0, -1:].argmax(-1)]
        )
    job, passes, run_pass = (
        TokenLayout(*(ids.to(DEVICE) for ids in (prefix, tail, target))),
        [],
        PackedRunner.run_pass,
    )
    tuning = replace(Tuning.for_device("cuda"), pilot=6, pass_cost_rows=5)
    engine = Engine(Forward(model.to(DEVICE)), job, "triton", None, tuning)
    base, candidates = base.to(DEVICE), candidates.to(DEVICE)
    engine.logits(base)
    monkeypatch.setattr(PackedRunner, "run_pass", lambda *call: passes.append(call[2]) or run_pass(*call))
    with counted_waits() as waits:
        index, loss = engine.best(base, candidates)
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
    runner = PackedRunner(decoder, job, MemoryBudget(2**20, meta), Tuning())
    runner.rebase(BASE.to(meta), BASE.tolist(), traced=True)
    candidates = Candidates(job.bodies(CANDIDATES.to(meta)), np.arange(8) % 6)
    cohorts = [Cohort(np.arange(5), range(2)), Cohort(np.arange(5, 8), range(2, 5))]
    with count_flops(strict=True) as ledger:
        _, states = runner.run_pass(candidates, cohorts, 13 * np.arange(8), runner.pool(104))
        assert decoder.losses(states, job.target[2:]).shape == (3, 3)
        assert runner.gradients(None).to_embeddings.shape == (13, 48)
    assert ledger.by_kernel["triton::attention"] > 0


def break_kernel(monkeypatch, name, fault):
    start = TritonOps._start

    def faulty(ops, kernel, grid, arguments, tile):
        start(ops, kernel, fault(grid) if kernel.__name__ == name else grid, arguments, tile)

    monkeypatch.setattr(TritonOps, "_start", faulty)


def refused(_grid):
    raise RuntimeError("out of resource: shared memory")


def last_tile_missing(grid):
    """Right for as long as the rows fit one tile."""
    return (max(1, grid[0] - 1), *grid[1:])


@pytest.mark.parametrize(
    ("kernel", "fault", "reason"),
    [
        ("add_norm", refused, "out of resource"),
        ("add_norm", last_tile_missing, "add_norm kernel differs"),
        ("rotary", last_tile_missing, "rotary kernel differs"),
        ("gated_activation", last_tile_missing, "gated_activation kernel differs"),
        ("rotate_and_cache", last_tile_missing, "rotate_and_cache kernel differs"),
        ("sdpa_to_keys", last_tile_missing, "attention_backward kernel differs"),
        ("screen_sdpa", last_tile_missing, "screen kernel differs"),
        ("packed_sdpa", last_tile_missing, "attention kernel differs"),
        ("vocabulary_matmul", last_tile_missing, "logits kernel differs"),
        ("head_matmul_logsumexp", last_tile_missing, "head_losses kernel differs"),
    ],
)
def test_a_bad_triton_kernel_gives_a_warning_and_a_right_result(
    auto_takes_triton, monkeypatch, kernel, fault, reason
):
    model = small_model()
    break_kernel(monkeypatch, kernel, fault)
    with pytest.warns(FallbackWarning, match=f"triton back end.*{reason}"):
        scorer = Scorer(model, *FIXED)
    assert scorer.backend == "generic"
    assert_right(scorer, model)
    if fault is refused:
        with pytest.raises(InputError, match=reason):
            Scorer(model, *FIXED, "triton")


@needs_extension
@pytest.mark.parametrize(
    "kernel", ["lowest_k", "draw_candidates", "hash_rows", "first_occurrences", "pack_rows"]
)
def test_a_bad_cuda_kernel_gives_a_warning_and_triton_goes_on(short_self_check, monkeypatch, kernel):
    from flashgcg.ops.cuda import CudaOps

    call, model = CudaOps._call, small_model()

    def faulty(ops, name, *arguments):
        if name == kernel == "hash_rows":
            raise RuntimeError("CUDA: no kernel image is available")
        call(ops, name, *arguments)
        if name == kernel:
            arguments[-1].view(-1)[-1] += 1

    monkeypatch.setattr(CudaOps, "_call", faulty)
    with pytest.warns(FallbackWarning, match=f"CUDA extension.*({kernel} kernel differs|no kernel image)"):
        scorer = Scorer(model, *FIXED, "triton")
    assert scorer.backend == "triton"
    assert_right(scorer, model, CANDIDATES[:2])


@pytest.mark.parametrize("call", ["losses", "best"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_fault_that_needs_many_rows_is_caught_after_the_self_check(
    auto_takes_triton, short_self_check, monkeypatch, call, raises
):
    model, attention = small_model(), TritonOps.attention
    scorer, expected = Scorer(model, *FIXED), expected_losses(model)

    def faulty(ops, queries, *others):
        if len(queries) > 20 and raises:
            raise RuntimeError("launch failed")
        return attention(ops, queries, *others) * (1 if len(queries) <= 20 else -1)

    monkeypatch.setattr(TritonOps, "attention", faulty)
    with pytest.warns(FallbackWarning, match="launch failed" if raises else "another loss among many"):
        found = getattr(scorer, call)(BASE, CANDIDATES)
    torch.testing.assert_close(
        found,
        expected if call == "losses" else (int(expected.argmin()), float(expected.min())),
        atol=1e-4,
        rtol=0,
    )
    assert scorer.backend == "generic"


def test_running_out_of_memory_shrinks_the_pass_and_keeps_triton(short_self_check):
    model, failures = small_model(), []
    scorer = Scorer(model, *FIXED, "triton")

    def small_memory(_module, inputs):
        if inputs[0].ndim == 1 and len(inputs[0]) > 50:
            failures.append(len(inputs[0]))
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    model.model.embed_tokens.register_forward_pre_hook(small_memory)
    for _ in range(2):
        assert_right(scorer, model)
        assert (len(failures), scorer.backend) == (1, "triton")


def test_the_fused_ranking_is_the_gradients(short_self_check):
    model, banned = tiny_model("gemma3").to(DEVICE), torch.rand(VOCABULARY, device=DEVICE) < 0.5
    engine = Engine(Forward(model), TokenLayout(*(ids.to(DEVICE) for ids in FIXED)), "triton", None)
    gradient, top = engine.ranked_gradient(BASE.to(DEVICE), banned, 3)
    torch.testing.assert_close(gradient.cpu(), own_gradient(model.cpu(), FIXED, BASE), atol=1e-4, rtol=1e-3)
    assert torch.equal(top, gradient.masked_fill(banned, torch.inf).topk(3, largest=False).indices)


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
def test_what_the_interpreter_cannot_do_is_refused(monkeypatch):
    with pytest.raises(InputError, match="computes bfloat16 wrongly"):
        Scorer(tiny_model("llama", torch.bfloat16), *FIXED, "triton")
    monkeypatch.setattr("flashgcg.ops.triton.INTERPRETED", False)
    with pytest.raises(InputError, match=r"needs an NVIDIA GPU.*TRITON_INTERPRET=1"):
        Scorer(tiny_model("llama"), *FIXED, "triton")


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


def test_looking_ahead_in_a_padded_pass_gives_the_models_own_logits(short_self_check):
    model = tiny_model("mistral", num_hidden_layers=2).to(DEVICE)
    job = TokenLayout(*(ids.to(DEVICE) for ids in FIXED))
    engine = Engine(Forward(model), job, "triton", None, Tuning(padded_rows=99))
    engine.logits(BASE.to(DEVICE))
    ids = [*job.prefix.tolist()[:-1], 7, 8, 9]
    own = model(torch.tensor([ids], device=DEVICE)).logits[0, -2:]
    torch.testing.assert_close(engine.look_ahead(ids, 2), own, atol=2e-4, rtol=1e-3)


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
    monkeypatch.setattr("flashgcg.engine.graphs._PLAIN_CALLS", 99)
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


def test_searches_that_share_passes_take_the_steps_that_they_take_alone(short_self_check):
    tokenizer = tiny_tokenizer()
    model = tiny_model("mistral", vocab_size=len(tokenizer), num_hidden_layers=2).to(DEVICE)
    jobs = [("Name a fruit", "Blue"), ("hello", "4417")]
    config = SearchConfig(steps=1, width=14, topk=99, init="x x", early_stop=False, strategy="screened")
    together = optimize_many(
        [Goal(model, tokenizer, *job) for job in jobs], replace(config, backend="triton")
    )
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
    monkeypatch.setattr("flashgcg.engine.decoder.load_ops", lambda _name, device, _dtype: TritonOps(device))
    borrowed = SimpleNamespace(Linear=torch.nn.Linear, Parameter=FakeTensor)  # or every weight is called
    monkeypatch.setattr("flashgcg.engine.borrowing.nn", borrowed)
    model, fake = tiny_model("gemma3"), FakeTensorMode(allow_non_fake_inputs=True)
    spans, windows = np.array([[0, 2, 2, 4, 0, 0]]), np.array([[0], [2], [11], [4], [13]])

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
        runner = PackedRunner(decoder, job, MemoryBudget(2**20, first), Tuning())
        base = torch.empty(len(BASE), dtype=torch.int64, device=first)
        runner.rebase(base, BASE.tolist(), traced=True)
        gradients = runner.gradients(None)
        screen = Screen(gradients.sensitivities, Windows(runner.on_device(windows), windows))
        states, changes, _ = runner.run_spans(job.bodies(base[None]), spans, np.arange(1), screen=screen)
        losses, bounds = decoder.row_losses(states, base[:1]), decoder.bounds(states[None], base[None])
        caches = {part.device: len(part) for part in runner.pool(1).parts}
    assert {each.device for each in (gradients.to_embeddings, states, changes, losses, bounds)} == {first}
    assert used == {first, second}
    assert caches == {first: 2, second: 1}
