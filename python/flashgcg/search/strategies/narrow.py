"""The fast strategy without a screen: narrow steps that keep all that they learn.

GCG scores 512 changes and keeps one. Here a step scores a few dozen, merges those that help, and remembers
which were tried, which helped and where changes pay. Searches that flashgcg 0.1 began go on with these steps.
"""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashgcg.search import state as saved
from flashgcg.search.config import SearchConfig
from flashgcg.search.objective import Objective
from flashgcg.search.strategies.strategy import Memory, Move, generator

# Chosen on the tuning jobs of benches/jobs.py.
_MIN_WIDTH = 48
_MAX_MERGED = 6  # changes that one step may combine
_MAX_RETRIED = 4  # changes that helped and were not taken get another try on the next suffix
_MAX_VERIFIED = 3  # estimates are lower bounds, so the leaders are scored in full until one holds
_ECHO_SHARE = 0.25  # of a step's candidates, while echoes pay
_RANK_SKEW = 2.0
_MAX_TRIED = 4096  # remembered, which keeps the saved state small


class Edit(NamedTuple):
    position: int
    tokens: tuple[int, ...]

    @property
    def span(self) -> range:
        return range(self.position, self.position + len(self.tokens))


def edited(ids: list[int], *edits: Edit) -> list[int]:
    ids = list(ids)
    for position, tokens in edits:
        ids[position : position + len(tokens)] = tokens
    return ids


@dataclass
class Experience:
    harm: list[float]  # for each position, what changing it has lately added to the loss
    spread: float = 0.0  # of such changes at one position
    echo_share: float = 0.0
    tried: list[list[int]] = field(default_factory=list)  # position, then tokens; oldest first
    runners_up: list[list[int]] = field(default_factory=list)
    fruitless: int = 0  # candidates scored since the suffix last changed


def appeal(harm: NDArray[np.float64], spread: float) -> NDArray[np.float64]:
    """A change helps with a chance near 1 / (1 + harm / spread)². The draws follow the square of that."""
    return np.asarray((1 + np.maximum(harm, 0) / (spread or np.inf)) ** -4)


class Narrow:
    def __init__(self, config: SearchConfig, banned: Tensor) -> None:
        self._config, self._banned = config, banned
        self._allowed = ~banned.cpu().numpy()
        self._echo_share = _ECHO_SHARE if config.echo else 0.0
        self._gradient: tuple[object, Tensor] | None = None

    def move(self, objective: Objective, ids: list[int], number: int, memory: Memory) -> Move:
        known, random = self._recall(memory, len(ids)), generator(self._config.seed, number)
        before = objective.loss(ids)
        edits, echoes = self._draw(objective, ids, known, random)
        known.runners_up = []
        if not edits:
            known.fruitless += _MIN_WIDTH
            return Move(ids, 0, asdict(known))

        estimates = objective.estimates(ids, [ids, *(edited(ids, edit) for edit in edits)])
        objective.lowest(estimates[1:])  # raises if all overflow
        own = float(estimates[0])
        changes = dict(zip(edits, (estimates[1:] - own).nan_to_num(np.inf, np.inf).tolist(), strict=True))
        helpful = sorted((edit for edit in edits if changes[edit] < 0), key=changes.__getitem__)
        ranking: dict[tuple[Edit, ...], float] = {(edit,): changes[edit] for edit in edits}
        if merges := self._merges(objective, ids, helpful, _MAX_MERGED):
            merged = objective.estimates(ids, [edited(ids, *merge) for merge in merges]) - own
            ranking |= zip(merges, merged.nan_to_num(np.inf, np.inf).tolist(), strict=True)
        leaders = sorted(ranking, key=ranking.__getitem__)[:_MAX_VERIFIED]
        hopeful = (leader for leader in leaders if ranking[leader] < 0)
        taken = next((each for each in hopeful if objective.loss(edited(ids, *each)) < before), ())
        known.fruitless += len(ranking)
        if not taken and known.fruitless > 2 * self._config.width:  # a local minimum: step out of it
            taken = leaders[0]
        self._learn(known, changes, taken, echoes)
        if taken:
            known.runners_up = [[e.position, *e.tokens] for e in helpful if e not in taken][:_MAX_RETRIED]
        return Move(edited(ids, *taken), len(ranking), asdict(known))

    def _draw(
        self, objective: Objective, ids: list[int], known: Experience, random: np.random.Generator
    ) -> tuple[list[Edit], set[Edit]]:
        """The step's changes, and the echoes among them. The longer a stall, the more there are."""
        width = min(self._config.width, max(_MIN_WIDTH, known.fruitless))
        retries = [Edit(position, tuple(tokens)) for position, *tokens in known.runners_up]
        echoes = self._echoes(objective, ids, known, int(width * known.echo_share + random.random()), random)
        layout, count = objective.first.layout, max(1, width - len(echoes) - len(retries))
        rows = np.arange(len(ids), 0, -1) + len(layout.tail) + len(layout.target) - 1  # to score a change
        places = appeal(np.array(known.harm), known.spread) / rows
        gradient = self._gradient_at(objective, ids).clone()
        swaps = self._swaps(objective, ids, known, gradient, places, count, _RANK_SKEW, random)
        edits = self._distinct(ids, known, [*echoes, *swaps, *retries], width)
        kept = objective.survivors([edited(ids, edit) for edit in edits])
        return [edits[index] for index in kept], set(echoes)

    @staticmethod
    def _distinct(ids: list[int], known: Experience, drawn: list[Edit], width: int) -> list[Edit]:
        """Those that give distinct new suffixes. From now on they count as tried."""
        by_result = {tuple(edited(ids, edit)): edit for edit in drawn}
        edits = [edit for result, edit in by_result.items() if list(result) != ids][:width]
        known.tried = [*known.tried, *([edit.position, *edit.tokens] for edit in edits)][-_MAX_TRIED:]
        return edits

    def resume(self, objective: Objective, ids: list[int], memory: Memory) -> None:
        if self._recall(memory, len(ids)).fruitless:
            self._gradient_at(objective, ids)

    def _recall(self, memory: Memory, length: int) -> Experience:
        if not memory:
            return Experience([0.0] * length, echo_share=self._echo_share)
        try:
            known = Experience(**memory)
            known.harm = [float(harm) for harm in known.harm]
            known.spread, known.echo_share = float(known.spread), float(known.echo_share)
            known.fruitless = int(known.fruitless)
            fits = len(known.harm) == length and all(
                0 <= position <= length - len(tokens) and all(0 <= t < len(self._allowed) for t in tokens)
                for position, *tokens in [*known.tried, *known.runners_up]
            )
        except (TypeError, ValueError, IndexError) as error:
            raise saved.damaged(repr(error)) from error
        if not fits:
            raise saved.damaged("what the fast strategy had learnt does not fit the suffix")
        return known

    def _gradient_at(self, objective: Objective, ids: list[int]) -> Tensor:
        key = (len(objective.active), ids)
        if self._gradient is None or self._gradient[0] != key:
            self._gradient = key, self._token_scores(objective, ids)
        return self._gradient[1]

    def _token_scores(self, objective: Objective, ids: list[int]) -> Tensor:
        """[S, V], lowest where a token is most likely to help."""
        return objective.gradient(ids, len(self._banned))

    def _swaps(
        self,
        objective: Objective,
        ids: list[int],
        known: Experience,
        gradient: Tensor,
        places: NDArray[np.float64],
        count: int,
        skew: float,
        random: np.random.Generator,
    ) -> list[Edit]:
        """Single tokens from the top of `gradient`, which is overwritten, with the odds `places` by position.

        A token's rank is topk * uniform ** skew. As those are tried, the next ones move up.
        """
        choices = len(ids) * int(self._allowed.sum())
        spent = [edit for edit in known.tried if len(edit) == 2] + [list(pair) for pair in enumerate(ids)]
        if sum(1 for _, token in {tuple(pair) for pair in spent} if self._allowed[token]) >= choices:
            known.tried, spent = [], spent[-len(ids) :]  # every change has had its turn
        gradient[tuple(objective.first.tensor(spent).T)] = torch.inf
        topk = min(self._config.topk, int(self._allowed.sum()))
        lowest = objective.first.engine.path.ops.lowest_k(gradient, self._banned, topk)
        top = lowest.cpu().numpy()
        by_rank = np.diff(np.linspace(0, 1, topk + 1) ** (1 / skew))
        odds = places[:, None] * by_rank
        # The smallest of exponential clocks: a weighted draw without replacement.
        clocks = -np.log1p(-random.random(odds.shape)) / odds
        fresh = np.flatnonzero(gradient.gather(1, lowest).cpu().numpy() != np.inf)
        drawn = fresh[clocks.ravel()[fresh].argsort(kind="stable")[:count]]
        positions, ranks = np.unravel_index(drawn, odds.shape)
        return [Edit(int(at), (int(top[at, rank]),)) for at, rank in zip(positions, ranks, strict=True)]

    def _echoes(
        self,
        objective: Objective,
        ids: list[int],
        known: Experience,
        count: int,
        random: np.random.Generator,
    ) -> list[Edit]:
        """Runs of the target's own tokens, which models tend to repeat and the gradient seldom suggests."""
        tried, edits = {tuple(edit) for edit in known.tried}, []
        for pick, first, length, place, spaced in random.random((4 * count, 5)):
            member = objective.active[int(pick * len(objective.active))]
            losses = np.cumsum(member.outcome(ids).token_losses)
            hard = min(int(np.searchsorted(losses, first * losses[-1])), len(losses) - 1)
            size = 1 + int(length * min(len(losses), len(ids) * 2 // 3))
            begin = min(max(0, hard - int(spaced * size)), len(losses) - size)
            tokens = member.layout.target[begin : begin + size]
            costs = np.convolve(np.maximum(known.harm, 0), np.ones(size), "valid")
            odds = np.cumsum(np.sqrt(appeal(costs, known.spread)))
            edit = Edit(int(np.searchsorted(odds, place * odds[-1])), tuple(tokens))
            allowed = max(tokens) < len(self._allowed) and self._allowed[tokens].all()
            if allowed and (edit.position, *tokens) not in tried and edit not in edits:
                edits.append(edit)
        return edits[:count]

    def _merges(
        self, objective: Objective, ids: list[int], helpful: list[Edit], most: int
    ) -> list[tuple[Edit, ...]]:
        """The best two changes that do not overlap, the best three, and so on."""
        chosen: list[Edit] = []
        merges: list[tuple[Edit, ...]] = []
        for edit in helpful:
            is_apart = not any(set(edit.span) & set(other.span) for other in chosen)
            if is_apart and len(chosen) < most:
                if chosen and not objective.survivors([edited(ids, *chosen, edit)]):
                    continue
                chosen.append(edit)
                merges.append(tuple(chosen))
        return merges[1:]

    def _learn(
        self, known: Experience, changes: dict[Edit, float], taken: tuple[Edit, ...], echoes: set[Edit]
    ) -> None:
        for edit, change in changes.items():
            if len(edit.tokens) == 1 and np.isfinite(change):
                surprise = change - known.harm[edit.position]
                known.harm[edit.position] += 0.3 * surprise
                known.spread += (0.05 if known.spread else 1) * (abs(surprise) - known.spread)
        for edit in taken:  # undoing it would give its gain back
            for position in edit.span:
                known.harm[position] -= changes[edit] / len(edit.tokens)
        if taken:
            known.fruitless = 0
        paid = echoes.intersection(taken)
        known.echo_share = self._echo_share if paid else max(known.echo_share * 0.6, self._echo_share / 8)
