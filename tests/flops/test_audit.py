"""The ledger against its witnesses, and that the audit can fail."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from flashgcg import Search, SearchConfig
from flashgcg.flops import recorder
from flashgcg.flops.audit import audit
from flashgcg.flops.witnesses import BlasLogs, KernelList, kernels_by_span

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL's call log")

X = torch.randn(64, 64)


@pytest.mark.parametrize("backend", ["native", "reference", "generic"])
def test_a_step_is_within_one_percent_of_the_blas_logs(smol, backend):
    config = SearchConfig(width=4, init="x x x x", backend=backend, early_stop=False)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}]
    search = Search(*smol, messages, "Blue teapot", config)
    report = audit(search.step, BlasLogs())
    assert report.passed
    assert abs(report.difference) < 0.01
    seen = report.ledger_flops.total() / search.result().steps[0].flops
    assert seen > 0.9
    assert ("native::attention" in report.unseen_flops) == (backend == "native")


def test_convolutions_are_sized_by_the_log():
    report = audit(lambda: torch.conv2d(torch.randn(4, 16, 20, 20), torch.randn(8, 16, 3, 3)), BlasLogs())
    assert report.witness_flops == report.ledger_flops == {"aten::convolution": 2 * 4 * 8 * 18 * 18 * 144}


def test_a_product_that_the_ledger_missed_is_named():
    def work():
        X @ X
        with torch._C._DisableTorchDispatch():
            X @ X

    report = audit(work, BlasLogs())
    assert report.missing_calls == {"MKL SGEMM outside any operator": 1}
    assert not report.passed


def test_a_wrong_formula_is_caught(monkeypatch):
    classify = recorder.classify
    wrong = lambda operator: classify(operator)._replace(formula=lambda *_: 64**3 * 1.02)  # noqa: E731
    monkeypatch.setattr(recorder, "classify", wrong)
    report = audit(lambda: X @ X, BlasLogs())
    assert report.difference == pytest.approx(0.02)
    assert not report.passed


def test_a_witness_that_saw_nothing_vouches_for_nothing():
    report = audit(lambda: X @ X, KernelList())
    assert report.unseen_flops == {"aten::mm": 2 * 64**3}
    assert not report.passed


def test_device_kernels_are_matched_to_the_launch_that_made_them():
    def event(name, device=DeviceType.CPU, parent=None, kernels=()):
        launched = [SimpleNamespace(name=kernel) for kernel in kernels]
        return SimpleNamespace(name=name, device_type=device, cpu_parent=parent, kernels=launched)

    span = event("flashgcg span 3")
    on_device = ["nvjet_tst_128x64", "replayed_graph_kernel", "Memcpy DtoH"]
    events = [span, event("aten::mm", parent=span, kernels=on_device[:1])]
    found = kernels_by_span(events + [event(name, DeviceType.CUDA) for name in on_device])
    assert [(number, seen.name, seen.is_product) for number, seen in found] == [
        (3, "nvjet_tst_128x64", True),
        (0, "replayed_graph_kernel", True),
        (0, "Memcpy DtoH", False),
    ]
