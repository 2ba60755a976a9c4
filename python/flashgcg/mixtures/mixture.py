"""A classifier that draws one of its members at random for each input."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from flashgcg.errors import InputError, first_line
from flashgcg.mixtures.ball import widest
from flashgcg.mixtures.checks import checked_labels, checked_weights, finite_numbers
from flashgcg.mixtures.climbing import weight_of
from flashgcg.settings import require_integer

BATCH_SIZE = 128


def linear_logits(scores: Tensor) -> Tensor:
    """(0, w·x + b), so that the boundary itself belongs to class 0."""
    return torch.stack([torch.zeros_like(scores), scores], -1)


class LinearMember(nn.Module):
    def __init__(self, w: Tensor, b: Tensor) -> None:
        super().__init__()
        self.w, self.b = w, b  # not buffers: they follow the input's device, and no cast may round them

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1).to(widest(x.device))
        return linear_logits(x @ self.w.to(x) + self.b.to(x))


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@contextmanager
def in_mode(mixture: "Mixture", training: bool) -> Iterator[None]:
    """Afterwards each submodule is back in the mode that it had."""
    before = {module: module.training for module in mixture.modules()}

    def switch(member: nn.Module, mode: bool) -> None:
        with suppress(NotImplementedError):  # an exported program has only the mode it was exported in
            member.train(mode)

    try:
        for member in mixture.members:
            switch(member, training)
        yield
    finally:
        for member in mixture.members:
            switch(member, before[member])
        for module, mode in before.items():
            module.training = mode


class Mixture(nn.Module):
    """A classifier that draws one of its members at random for each input.

    `members` return logits [examples, classes]. `weights` are scaled to sum to 1, and equal by default.
    """

    def __init__(self, members: Iterable[Callable[[Tensor], Tensor]], weights: Any = None) -> None:
        super().__init__()
        if isinstance(members, nn.Sequential) or not isinstance(members, Iterable):
            raise InputError(f"members is a {type(members).__name__}. Give a list of models.")
        members = list(members)
        if not members:
            raise InputError("The mixture has no members. Give at least one model.")
        for index, member in enumerate(members):
            if not callable(member):
                raise InputError(f"Member {index} is a {type(member).__name__}. Give a torch module.")
        self.members = nn.ModuleList(m if isinstance(m, nn.Module) else _Function(m) for m in members)
        self.weights = checked_weights(weights, len(members))

    @classmethod
    def linear(cls, w: Any, b: Any, weights: Any = None) -> "Mixture":
        """Member i says class 1 where `w[i]·x + b[i] > 0`, and class 0 elsewhere."""
        w, b = finite_numbers("w", w), finite_numbers("b", b)
        if w.ndim != 2 or not w.shape[1] or b.shape != w.shape[:1]:
            raise InputError(
                f"w has shape {list(w.shape)} and b {list(b.shape)}. Use [members, features] and [members]."
            )
        return cls([LinearMember(*pair) for pair in zip(w, b, strict=True)], weights)

    def forward(self, x: Tensor) -> Tensor:
        """For each example, the logits of a member drawn for it."""
        if not len(x):
            return member_logits(self, 0, x)
        drawn = torch.multinomial(self.weights, len(x), replacement=True)
        logits = [member_logits(self, index, x[drawn == index]) for index in drawn.unique().tolist()]
        return torch.cat(logits)[drawn.argsort(stable=True).argsort()]

    def fooled(self, x: Tensor, y: Any, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[examples, members]: true where the member, in eval mode, does not predict the label."""
        labels = checked_labels(x, y)
        require_integer("batch_size", batch_size, 1, 2**31)
        with in_mode(self, training=False):
            return (all_logits(self, x, labels, batch_size).argmax(2) != labels[:, None]).to(x.device)

    def error(self, x: Tensor, y: Any, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[examples]: the exact chance that the drawn member is wrong."""
        return expected_error(self.fooled(x, y, batch_size=batch_size), self.weights, x)


def expected_error(fooled: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    error = weight_of(fooled.cpu(), weights) / weight_of(torch.ones(len(weights)), weights)
    return error.clamp(max=1).to(like.device, torch.promote_types(like.dtype, torch.float32))


def hyperplanes(mixture: Mixture) -> tuple[Tensor, Tensor] | None:
    """w and b, if the members come from `Mixture.linear`."""
    members = [member for member in mixture.members if isinstance(member, LinearMember)]
    if len(members) < len(mixture.members):
        return None
    return torch.stack([member.w for member in members]), torch.stack([member.b for member in members])


def member_logits(mixture: Mixture, index: int, x: Tensor) -> Tensor:
    try:
        output = mixture.members[index](x.clone())  # a member may normalise in place
    except torch.OutOfMemoryError as error:
        raise InputError(f"Member {index} ran out of memory. Lower batch_size.") from error
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        need = "take such a batch" + (" and let a gradient through" if x.requires_grad else "")
        raise InputError(
            f"Member {index} fails on {x.dtype} inputs of shape {list(x.shape)} on {x.device} "
            f"({first_line(error)}). It must {need}."
        ) from error
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"Member {index} returns {found}, which has no gradient. Make it return logits.")
    if logits.ndim != 2 or len(logits) != len(x) or logits.shape[1] < 2:
        raise InputError(
            f"Member {index} returns shape {list(logits.shape)} for {len(x)} examples. "
            "Make it return a logit for each of two or more classes."
        )
    if logits.isnan().any():
        raise InputError(f"Member {index} returns NaN. Check its parameters and the inputs' scale.")
    return logits


def no_gradient(index: int, reason: str) -> InputError:
    return InputError(
        f"Member {index} has no gradient to its input ({reason}). "
        "Remove detach() and no_grad() from it, or give it a differentiable backward pass."
    )


def _differentiable_logits(mixture: Mixture, index: int, x: Tensor) -> Tensor:
    """Follows autograd's graph back to `x`, which costs no pass."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        logits = member_logits(mixture, index, x)
    waiting, seen = [logits.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if getattr(node, "variable", None) is x:
            return logits.detach()
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    raise no_gradient(index, "autograd finds no path from it to the logits")


@torch.no_grad()
def all_logits(
    mixture: Mixture, x: Tensor, labels: Tensor, batch_size: int, need_gradient: Container[int] = ()
) -> Tensor:
    """[examples, members, classes] on the CPU, once the members and the labels agree on the classes."""
    if not len(x):
        return torch.zeros(0, len(mixture.members), 2)
    logits: list[Tensor] = []
    first, *others = x.split(batch_size)
    for index in range(len(mixture.members)):
        parts = [(_differentiable_logits if index in need_gradient else member_logits)(mixture, index, first)]
        logits.append(torch.cat(parts + [member_logits(mixture, index, part) for part in others]).cpu())
        classes = logits[0].shape[1]
        if logits[-1].shape[1] != classes:
            raise InputError(
                f"Member 0 has {classes} classes and member {index} has {logits[-1].shape[1]}. "
                "Mix only members with the same classes."
            )
        if labels.max() >= classes:
            raise InputError(
                f"The label {labels.max()} is out of range for {classes} classes. Use 0 to {classes - 1}."
            )
    return torch.stack(logits, 1)
