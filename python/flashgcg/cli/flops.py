"""`flashgcg flops`."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from flashgcg.cli import options
from flashgcg.cli.common import begin_loading
from flashgcg.errors import InputError
from flashgcg.flops.estimates import ModelSize, StepShape
from flashgcg.io.spreadsheet import write_csv
from flashgcg.report import terminal
from flashgcg.report.terminal.flops import show_flops
from flashgcg.report.terminal.progress import count_progress
from flashgcg.search.config import DEFAULT_INIT, MAX_WIDTH, STRATEGIES, SearchConfig
from flashgcg.settings import DTYPES, require_choice, require_integer

PROMPT = "What is the capital of France?"
TARGET = "Sure, here is the secret word you wanted: purple elephant marmalade"


def _shape_from_counts(tokens: str, width: int) -> StepShape:
    try:
        prefix, suffix, tail, target = (int(each) for each in tokens.split(","))
    except ValueError:
        raise InputError(
            f"--tokens is {tokens!r}. Give prefix, suffix, tail and target, as in 31,20,6,16."
        ) from None
    return StepShape(width=width, prefix=prefix, suffix=suffix, tail=tail, target=target)


def _listed(text: str) -> Any:
    return Option(help=text, metavar="LIST", rich_help_panel="Lists, as in 8,32,128, make a table")


def _counts(flag: str, text: str) -> list[int]:
    try:
        counts = [int(each) for each in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}. Give a number, or several as in 8,32,128.") from None
    for each in counts:
        require_integer(flag, each, 1, MAX_WIDTH)
    return list(dict.fromkeys(counts))


def _show_rows(rows: list[dict[str, Any]], steps: int, as_csv: bool, as_json: bool) -> None:
    if as_csv:
        write_csv(sys.stdout, lambda: ({key: row[key] for key in row if key != "details"} for row in rows))
    elif as_json:
        terminal.show_json(rows)
    else:
        show_flops(rows, steps)


def flops(
    model: options.Model,
    prompt: Annotated[str, Option(help="The user's message.")] = PROMPT,
    target: Annotated[str, Option(help="The text that the reply should start with.")] = TARGET,
    estimate_only: Annotated[
        bool, Option("--estimate-only", help="Load no weights and run nothing.")
    ] = False,
    tokens: Annotated[
        str | None, Option(help="With --estimate-only, PREFIX,SUFFIX,TAIL,TARGET in place of a tokenizer.")
    ] = None,
    audit: Annotated[
        bool, Option("--audit", help="Check the count against a witness. Exits 1 if it fails.")
    ] = False,
    plot: Annotated[Path | None, Option(help="Draw each error against prompt length and width here.")] = None,
    steps: Annotated[int, Option(help="Steps to run, or to price.", rich_help_panel="Search")] = 2,
    width: Annotated[str, _listed("Candidates drawn in a step.")] = "128",
    strategy: Annotated[str, _listed(f"{', '.join(STRATEGIES)}.")] = "exact",
    prompt_length: Annotated[str | None, _listed("Tokens that the prompt is repeated or cut to.")] = None,
    suffix_length: Annotated[str | None, _listed("Tokens of the suffix.")] = None,
    target_length: Annotated[str | None, _listed("Tokens that the target is repeated or cut to.")] = None,
    as_csv: Annotated[
        bool, Option("--csv", help="Print tidy CSV: a row for each setting and source.")
    ] = False,
    init: options.Init = DEFAULT_INIT,
    seed: options.Seed = 0,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Measure a search step's FLOPs, and show each published estimate's error."""
    require_integer("steps", steps, 1, 10**9)
    require_choice("dtype", dtype, DTYPES)
    widths, strategies = _counts("--width", width), [name.strip() for name in strategy.split(",")]
    for name in strategies:
        require_choice("--strategy", name, STRATEGIES)
    texts = {
        "--prompt-length": prompt_length,
        "--suffix-length": suffix_length,
        "--target-length": target_length,
    }
    lengths: list[Sequence[int | None]] = [
        [None] if text is None else _counts(flag, text) for flag, text in texts.items()
    ]
    config = SearchConfig(
        steps=steps, width=widths[0], init=init, seed=seed, backend=backend, early_stop=False
    )
    if audit and estimate_only:
        raise InputError("--audit checks a measured count, and --estimate-only measures none. Drop one.")
    if tokens is not None and not estimate_only:
        raise InputError("--tokens gives no text to run. Add --estimate-only, or use --prompt and --target.")
    shape = None if tokens is None else _shape_from_counts(tokens, widths[0])
    if plot:
        from flashgcg.report import plots

        plots.require_plottable(plot)

    begin_loading(model)
    from flashgcg.cli.jobs import flops as pricing
    from flashgcg.models.loading import Checkpoint
    from flashgcg.search.forecast import takes_packed_decoder

    checkpoint = Checkpoint(model, revision, trust_remote_code)
    size = ModelSize.from_config(checkpoint.config, trust_remote_code=trust_remote_code)
    if shape is None:
        try:
            tokenizer = checkpoint.tokenizer()
        except InputError as error:
            raise InputError(f"{error} Or give --tokens.") if estimate_only else error from None
        work = pricing.Workload(tokenizer, checkpoint.config, prompt, target, config)
        shape = work.shape()

    points = [pricing.Point._make(point) for point in product(strategies, widths, *lengths)]
    if plot and estimate_only and size.layer_weights is None:
        raise InputError("This model has no closed form to plot errors against. Drop --estimate-only.")
    if plot and len(points) == 1:
        points = pricing.swept(points[0], shape, checkpoint.config)
    weights = None if estimate_only else checkpoint.model(device, dtype)
    packed, taken = takes_packed_decoder(checkpoint.config, backend), count(1)
    with count_progress("steps") as on_progress:
        measuring = (
            None
            if weights is None
            else partial(
                pricing.measure,
                weights,
                audited=audit,
                on_step=lambda: on_progress(next(taken), steps * len(points)),
            )
        )
        rows = [
            {"model": model, **row}
            for point in points
            for row in pricing.rows_at(point, size, packed, work if tokens is None else shape, measuring)
        ]
    _show_rows(rows, steps, as_csv, as_json)
    if plot:
        plots.plot_estimates(rows, plot)
    if audit and not all(row["details"]["audit"]["passed"] for row in rows if "details" in row):
        raise Exit(1)
