import torch


def test_fresh_buffers_are_poisoned_and_the_meta_device_still_takes_no_memory():
    assert torch.empty(3).isnan().all()
    with torch.device("meta"):
        assert torch.nn.Linear(3, 3).weight.is_meta
