"""Which module launched each product, forward and backward, and for what.

Calls are seen by wrapping `Module.__call__`. Hooks would be copied and pickled with a model, and would turn
off torch's fused layers. A backward product belongs to the call that made its autograd node.
"""

import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashgcg.flops import phases
from flashgcg.flops.anatomy import Anatomy, anatomy, read_by_head, read_by_model
from flashgcg.flops.patches import Patches
from flashgcg.flops.recorder import recorder
from flashgcg.flops.usage import ModelUsage, Sequences, Usage

_NO_BACKWARD = -1  # the graph task of a thread that is in no backward pass
_MOST_STEPS_TO_A_WEIGHT = 5  # transposes, casts and slices between a parameter and its product


class _Site(NamedTuple):
    """A module's place in its model. It holds no reference to either, so they are freed as usual."""

    name: str
    part: str
    matrices: frozenset[tuple[int, ...]]  # the shapes of its own
    model: ModelUsage | None
    read: Callable[..., Sequences | None] | None  # where tokens are counted


class _Pass(NamedTuple):
    model: ModelUsage
    read: Sequences
    task: int
    around: "_Pass | None"  # a head's pass may be part of its model's
    went_back_in: set[int]  # graph tasks


class _Call(NamedTuple):
    site: _Site
    within: _Pass | None
    task: int


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, _Call]] = []


def _identity(module: nn.Module) -> Any:
    """What a module shares with the replicas that `DataParallel` makes of it for each call."""
    return vars(module).get("_forward_hooks", module)


class ModuleWatch(Usage):
    """Beside `root` it takes each language model that runs, or without one any model, named by class."""

    def __init__(self, root: nn.Module | None) -> None:
        super().__init__()
        self._takes_all, self._running, self._lock = root is None, _Running(), threading.RLock()
        self._sites: dict[int, tuple[weakref.ref[Any], _Site | None]] = {}
        self._names: Counter[str] = Counter()
        self._tag = object()  # our key in the metadata of autograd's nodes
        if root is not None:
            self._adopt(root, "", is_root=True)

    # Where modules are.

    def _is_known(self, module: nn.Module) -> bool:
        known = self._sites.get(id(identity := _identity(module)))
        return known is not None and known[0]() is identity

    def _site(self, module: nn.Module) -> _Site | None:
        if not self._is_known(module):
            if not (vars(module).get("_modules") or vars(module).get("_parameters")):
                return None  # a loss function, say, that is made for each call
            with self._lock:
                self._meet(module)
        return self._sites[id(_identity(module))][1]

    def _meet(self, module: nn.Module) -> None:
        if self._running.calls:  # it may have been added since, as an adapter is
            parent, call = self._running.calls[-1]
            for name, each in parent.named_modules(prefix=call.site.name):
                if not self._is_known(each):
                    self._place(each, _site_of(each, name, call.site.model, None))
        if not self._is_known(module):
            if self._takes_all:
                self._adopt(_owner(module), None, is_root=True)
            else:
                self._adopt_language_models(_owner(module), is_root=True)
        if not self._is_known(module):
            self._place(module, None)

    def _is_taken(self, module: nn.Module) -> bool:
        return self._is_known(module) and self._site(module) is not None

    def _adopt_language_models(self, module: nn.Module, is_root: bool) -> None:
        """A draft or a copy is in the total, so the estimates have to price it too."""
        if self._is_taken(module):
            return
        if anatomy(module, is_root) and not any(map(self._is_taken, module.modules())):
            self._adopt(module, None, is_root)
            return
        self._place(module, None)
        for child in module.children():
            self._adopt_language_models(child, is_root=False)

    def _place(self, module: nn.Module, site: _Site | None) -> None:
        identity = _identity(module)
        self._sites[id(identity)] = weakref.ref(identity), site

    def _adopt(self, module: nn.Module, name: str | None, is_root: bool) -> None:
        """A language model that has run by itself keeps its name when it is met inside a wrapper."""
        if self._is_known(module) and (site := self._site(module)) and site.model:
            return
        found = anatomy(module, is_root)
        if name is None or (found and self._takes_all):
            self._names[kind := type(module).__name__] += 1
            name = kind if self._names[kind] == 1 else f"{kind}#{self._names[kind]}"
        if found:
            self._names[type(module).__name__] += not name
            self.models.append(model := ModelUsage(name or type(module).__name__, found.size))
            for inner, each in module.named_modules(prefix=name):
                self._place(each, _site_of(each, inner, model, found))
            return
        self._place(module, _site_of(module, name, None, None))
        for inner, child in module.named_children():
            is_listed = is_root and isinstance(module, nn.ModuleDict | nn.ModuleList)
            self._adopt(child, f"{name}.{inner}" if name else inner, is_listed)

    # What they do.

    def call(self, run: Callable[[], Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        site = self._site(module)
        if site is None:
            return run()
        calls, task = self._running.calls, torch._C._current_graph_task_id()
        around = self._current()[0]
        within = around.within if around else None
        if around and around.task != task:  # a checkpoint is running the pass again
            self._goes_back(around, task)
        is_checking = phases.SELF_CHECK in phases.names_in(recorder().phase) if site.read else False
        read = site.read(args, kwargs) if site.read and not is_checking else None
        if read and site.model:
            within = _Pass(site.model, read, task, within, set())
        call, first_node = _Call(site, within, task), torch._C._autograd._get_sequence_nr()
        calls.append((module, call))
        try:
            result = run()
        finally:
            calls.pop()
        if read and site.model and task == _NO_BACKWARD:
            with self._lock:
                site.model._called.add(read, backward=False)
        self._tag_nodes(result, range(first_node, torch._C._autograd._get_sequence_nr()), call)
        return result

    def _tag_nodes(self, result: Any, made: range, call: _Call) -> None:
        """The calls inside have ended, and have tagged their own."""
        waiting, seen = list(_nodes_of(result)) if made else [], set()
        while waiting:
            node = waiting.pop()
            if node is not None and node._sequence_nr() in made and node not in seen:
                seen.add(node)
                node.metadata.setdefault(self._tag, call)
                waiting += [behind for behind, _ in node.next_functions]

    def _current(self) -> tuple[_Call | None, Any]:
        """The call that this thread is working for, and the autograd node if that is on the way back."""
        calls = self._running.calls
        if calls and calls[-1][1].task == torch._C._current_graph_task_id():
            return calls[-1][1], None
        node: Any = torch._C._current_autograd_node()
        return (None if node is None else node.metadata.get(self._tag)), node

    def _goes_back(self, call: _Call, task: int) -> None:
        """A reentrant checkpoint's second run has a graph task of its own, and is no further pass."""
        within = call.within
        with self._lock:
            while within and within.task == call.task and task not in within.went_back_in:
                within.went_back_in.add(task)
                within.model._called.add(within.read, backward=True)
                within = within.around

    def launched(self, kernel: str, flops: int) -> None:
        call, node = self._current()
        parts = _parts(call, node, kernel, flops) if call else {}
        with self._lock:
            now = time.perf_counter()
            self.span = self.span[0] if self.span else now, now
            if call is None or not flops:
                return
            if node is not None:
                self._goes_back(call, torch._C._current_graph_task_id())
            if call.site.name:
                self.by_module[call.site.name] += flops
            if call.site.model:
                call.site.model.flops += flops
            self.by_part.update({part: amount for part, amount in parts.items() if amount})

    def bypassed(self, model: Any, read: Sequences, backward: bool) -> None:
        sites = (self._site(each) for each in model.modules())
        if usage := next((site.model for site in sites if site and site.model), None):
            with self._lock:
                usage._bypassed.add(read, backward=False)
                if backward:
                    usage._bypassed.add(read, backward=True)


def _site_of(module: nn.Module, name: str, model: ModelUsage | None, found: Anatomy | None) -> _Site:
    own = [each for each in module._parameters.values() if each is not None]
    matrices = frozenset(
        tuple(each.shape) for each in own if not nn.parameter.is_lazy(each) and each.ndim > 1
    )
    if found and module is found.head:
        return _Site(name, "head", matrices, model, read_by_head)
    kind = type(module).__name__.lower()
    part = "attention" if "attention" in kind or "attn" in kind else "other"
    part = "layers" if matrices or hasattr(module, "in_features") else part
    return _Site(name, part, matrices, model, read_by_model if found and module is found.reader else None)


def _owner(module: nn.Module) -> nn.Module:
    """The outermost model around it whose `forward` or `generate` was called by name, and so unseen."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("forward", "generate") and frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and any(each is module for each in caller.modules()):
                module = caller
        frame = frame.f_back
    return module


def _nodes_of(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        with suppress(RuntimeError):  # a view whose base has changed in place may have none to give
            yield value.grad_fn
    elif isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _nodes_of(each)
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from _nodes_of([getattr(value, name, None) for name in type(value).__dataclass_fields__])


def _parts(call: _Call, node: Any, kernel: str, flops: int) -> dict[str, int]:
    if node is None and call.task != _NO_BACKWARD:
        return {"recomputed": flops}
    part = "attention" if "_scaled_dot_product" in kernel or "flex_attention" in kernel else call.site.part
    if part == "attention" and call.within and (read := call.within.read).tokens:
        to_cache = flops * read.cached // (read.cached + read.tokens)
        return {"attention": flops - to_cache, "cache": to_cache}
    to_weights = _to_weights(node, call.site, flops) if node is not None and call.site.matrices else 0
    return {part: flops - to_weights, "weight_gradients": to_weights}


def _to_weights(node: Any, site: _Site, flops: int) -> int:
    """A product's node launches as much for each factor whose gradient is wanted."""
    wanted = [_parameter_behind(edge) for edge, _ in node.next_functions if edge and _is_wanted(edge)]
    factors = [each for each in wanted if each is None or each.ndim > 1]
    weights = sum(each is not None and tuple(each.shape) in site.matrices for each in factors)
    return flops * weights // max(1, len(factors))


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # a leaf that `autograd.grad` was asked for
        return True


def _parameter_behind(node: Any) -> nn.Parameter | None:
    for _ in range(_MOST_STEPS_TO_A_WEIGHT):
        if isinstance(variable := getattr(node, "variable", None), nn.Parameter):
            return variable
        if len(behind := [each for each, _ in node.next_functions if each]) != 1:
            break
        node = behind[0]
    return None


def _called(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not (watches := recorder().usages()):
        return original(module, *args, **kwargs)
    if torch._C._get_tracing_state():  # it would trace the shapes that we read
        return original(module, *args, **kwargs)
    run = partial(original, module, *args, **kwargs)
    for watch in watches:
        assert isinstance(watch, ModuleWatch)
        run = partial(watch.call, run, module, args, kwargs)
    return run()


module_calls = Patches(lambda: [(nn.Module, "__call__", _called)])
