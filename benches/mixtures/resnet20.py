"""The ResNet-20 mixtures of DVERGE (Yang et al., 2020), with batch norm folded into the convolutions."""

import torch
from safetensors.torch import load_file
from torch import nn


def folded(state, convolution, norm, stride=1):
    weight = state[f"{convolution}.weight"]
    scale = state[f"{norm}.weight"] / (state[f"{norm}.running_var"] + 1e-5).sqrt()
    outputs, inputs, size, _ = weight.shape
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)
    bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
    layer.load_state_dict({"weight": weight * scale.view(-1, 1, 1, 1), "bias": bias})
    return layer


class Block(nn.Module):
    def __init__(self, state, name, stride):
        super().__init__()
        self.first = folded(state, f"{name}.conv1", f"{name}.bn1", stride)
        self.second = folded(state, f"{name}.conv2", f"{name}.bn2")
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = folded(state, f"{name}.downsample.0", f"{name}.downsample.1", stride)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet20(nn.Module):
    def __init__(self, state, name):
        super().__init__()
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, state[f"{name}.normalizer.{statistic}"].view(1, 3, 1, 1))
        name += ".model"
        self.stem = folded(state, f"{name}.conv1", f"{name}.bn1")
        self.blocks = nn.Sequential()
        for stage in (1, 2, 3):
            for block in range(3):
                stride = 2 if stage > 1 and block == 0 else 1
                self.blocks.append(Block(state, f"{name}.layer{stage}.{block}", stride))
        self.head = nn.Linear(64, 10)
        self.head.load_state_dict({key: state[f"{name}.fc.{key}"] for key in ("weight", "bias")})

    def forward(self, x):
        x = ((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.head(self.blocks(self.stem(x).relu_()).mean((2, 3)))


def load_members(path):
    state = load_file(path)
    names = sorted({key.split(".")[0] for key in state})
    members = [ResNet20(state, name).to(memory_format=torch.channels_last) for name in names]
    return [member.eval().requires_grad_(False) for member in members]
