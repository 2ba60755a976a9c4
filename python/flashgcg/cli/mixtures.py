"""`flashgcg mixture evaluate` and `lattice`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from flashgcg.cli import options
from flashgcg.cli.common import INTERRUPTED
from flashgcg.errors import InputError
from flashgcg.io.files import require_writable
from flashgcg.report import terminal
from flashgcg.report.terminal import mixtures as mixtures_report
from flashgcg.report.terminal.progress import share_progress
from flashgcg.settings import require_choice, require_integer

app = Typer(no_args_is_help=True, help="Attack a classifier that draws one of several models at random.")

_SEARCH = "Attacks"
Data = Annotated[Path, Option(help="An .npz file with inputs x and labels y.")]
Eps = Annotated[str, Option(help="The budget, such as 0.01 or 8/255.")]
Norm = Annotated[str, Option(help="linf or l2.")]
Bounds = Annotated[str, Option(help="LOW,HIGH of valid inputs, or none.")]
Weights = Annotated[str | None, Option(help="One for each member, such as 2,1,1.", show_default="equal")]
AsStored = Annotated[bool, Option("--as-stored", help="Neither scale uint8 nor move the channels first.")]


def _setting(text: str) -> Any:
    return Option(help=text, rich_help_panel=_SEARCH)


def _numbers(flag: str, text: str, count: int | None, example: str) -> list[float]:
    """Separated by commas. Each may be a fraction."""
    try:
        parts = [part.partition("/") for part in text.split(",")]
        numbers = [float(above) / float(below if slash else 1) for above, slash, below in parts]
    except (ValueError, ZeroDivisionError):
        numbers = []
    if not numbers or count not in (None, len(numbers)):
        raise InputError(f"{flag} is {text!r}. Write it like {example}.")
    return numbers


def _budget(eps: str, norm: str, bounds: str) -> dict[str, Any]:
    ends = None if bounds.lower() == "none" else tuple(_numbers("--bounds", bounds, 2, "0,1 or none"))
    budget: dict[str, Any] = {
        "eps": _numbers("--eps", eps, 1, "0.01 or 8/255")[0],
        "norm": norm,
        "bounds": ends,
    }
    from flashgcg.mixtures.checks import require_budget

    require_budget(**budget)
    return budget


def _weights(text: str | None) -> list[float] | None:
    return None if text is None else _numbers("--weights", text, None, "2,1,1")


@app.command()
def evaluate(
    models: Annotated[
        list[str],
        Argument(
            help="FILE.py:FUNCTION, MODULE:FUNCTION, .pt2 or .pt files, which all run code; or a linear .npz."
        ),
    ],
    data: Data,
    eps: Eps,
    norm: Norm = "linf",
    bounds: Bounds = "0,1",
    weights: Weights = None,
    limit: Annotated[int | None, Option(help="Take only the first so many examples.")] = None,
    as_stored: AsStored = False,
    attacks: Annotated[str, _setting("Which to run.")] = "eol-pgd,loe-pgd,arc,lattice-climber",
    steps: Annotated[int | None, _setting("50 by default, and 20 rounds for ARC.")] = None,
    step_size: Annotated[float | None, _setting("The first step's length.")] = None,
    schedule: Annotated[str | None, _setting("constant, halving, cosine or geometric.")] = None,
    order: Annotated[str, _setting("Of the members: weight, random or all.")] = "weight",
    restarts: Annotated[int, _setting("Runs of each attack.")] = 1,
    random_start: Annotated[bool, _setting("Start the first run at random too.")] = False,
    rivals: Annotated[int, _setting("Classes that ARC searches.")] = 9,
    average: Annotated[str, _setting("For LOE-PGD: logits or probabilities.")] = "logits",
    seed: Annotated[int, _setting("Fixes random starts and orders.")] = 0,
    batch_size: Annotated[int, _setting("The most examples in one pass.")] = 128,
    alpha: Annotated[float, Option(help="The intervals' confidence is 1 - alpha.")] = 0.05,
    save: Annotated[Path | None, Option(help="Write each example's worst case to this new .npz.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Print a mixture's expected accuracy under each attack, and under the worst for each example."""
    if not 0 < alpha < 1:
        raise InputError(f"--alpha is {alpha}. Use a number between 0 and 1, such as 0.05.")
    if limit is not None:
        require_integer("--limit", limit, 1, 2**31)
    if save:
        require_writable(save)
        if save.exists():
            raise InputError(f"{save} exists already. Remove it, or choose another path.")
    budget = _budget(eps, norm, bounds)
    from flashgcg.mixtures import loading, summary, worst_case
    from flashgcg.mixtures.attack import ORDERS
    from flashgcg.mixtures.pgd import AVERAGES
    from flashgcg.models.devices import choose_device, dtype_name

    names = [name.strip().lower() for name in attacks.split(",")]
    for name in names:
        require_choice("An attack", name, tuple(summary.ATTACKS))
    require_choice("--order", order, ORDERS)
    require_choice("--average", average, AVERAGES)
    settings = {"steps": steps, "step_size": step_size, "schedule": schedule, "order": order}
    settings |= {"restarts": restarts, "random_start": random_start, "rivals": rivals, "average": average}
    place, results = choose_device(device), {}
    with redirect_stdout(sys.stderr):  # what the user's code prints is no part of the result
        mixture = loading.load_mixture(models, _weights(weights), place)
        chosen = {
            name: summary.make_attack(name, mixture, **budget, **settings, seed=seed, batch_size=batch_size)
            for name in names
        }
        examples = loading.load_examples(data, mixture, slice(limit), budget["bounds"], as_stored, place)
        clean = mixture.error(examples.x, examples.y, batch_size=batch_size)
        loading.warn_of_unsteady_members(mixture, examples.x)
        try:
            for name, attack in chosen.items():
                with share_progress(name) as on_progress:
                    results[name] = attack.run(examples.x, examples.y, on_progress)
        except KeyboardInterrupt:
            terminal.note("Interrupted. These are the attacks that finished.")

    worst = worst_case(results.values()) if results else None
    report = {
        "weights": mixture.weights.tolist(),
        "examples": len(examples.x),
        "conversions": examples.conversions,
        **budget,
        "device": str(place),
        "dtype": dtype_name(examples.x.dtype),
        "alpha": alpha,
        "clean": summary.accuracy(clean, alpha),
        "attacks": {
            name: summary.summarize(result, alpha) | {"settings": summary.settings_of(chosen[name])}
            for name, result in results.items()
        },
        "worst_case": summary.summarize(worst, alpha) if worst else None,
        "interrupted": len(results) < len(chosen),
    }
    (terminal.show_json if as_json else mixtures_report.show_evaluation)(report)
    if save and worst:
        summary.save_adversarial(save, worst, examples.y)
    if report["interrupted"]:
        raise Exit(INTERRUPTED)


@app.command()
def lattice(
    model: Annotated[str, Argument(help="An .npz file with w and b, or a factory of a linear mixture.")],
    data: Data,
    eps: Eps,
    norm: Norm = "linf",
    bounds: Bounds = "0,1",
    weights: Weights = None,
    example: Annotated[int, Option(help="Which one, from 0.")] = 0,
    as_stored: AsStored = False,
    plot: Annotated[Path | None, Option(help="Draw the lattice here.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the sets of linear members that can be fooled together at one example."""
    require_integer("--example", example, 0, 2**31)
    if plot:
        from flashgcg.report import plots

        plots.require_plottable(plot)
    budget = _budget(eps, norm, bounds)
    from flashgcg.mixtures import AdversarialLattice
    from flashgcg.mixtures.loading import load_examples, load_mixture
    from flashgcg.models.devices import choose_device

    cpu = choose_device("cpu")
    with redirect_stdout(sys.stderr):
        mixture = load_mixture([model], _weights(weights), cpu)
    one = load_examples(data, mixture, slice(example, example + 1), budget["bounds"], as_stored, cpu)
    found = AdversarialLattice(mixture, one.x[0], one.y[0], **budget)
    report = {"nodes": [asdict(node) for node in found.nodes()], "optimum": asdict(found.optimum())}
    (terminal.show_json if as_json else mixtures_report.show_lattice)(report)
    if plot:
        plots.plot_lattice(report, plot)
