"""`flashgcg flops`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from flashgcg.cli import options
from flashgcg.cli.common import begin_loading
from flashgcg.errors import InputError
from flashgcg.flops.estimates import ModelSize, StepShape
from flashgcg.report import terminal
from flashgcg.report.terminal.flops import show_flops
from flashgcg.report.terminal.progress import step_progress
from flashgcg.search.config import DEFAULT_INIT, SearchConfig
from flashgcg.settings import DTYPES, require_choice, require_integer

PROMPT = "What is the capital of France?"
TARGET = "Sure, here is the secret word you wanted: purple elephant marmalade"


def _shape_from_counts(tokens: str, width: int) -> StepShape:
    try:
        prefix, suffix, tail, target = (int(count) for count in tokens.split(","))
    except ValueError:
        raise InputError(
            f"--tokens is {tokens!r}. Give prefix, suffix, tail and target, as in 31,20,6,16."
        ) from None
    return StepShape(width=width, prefix=prefix, suffix=suffix, tail=tail, target=target)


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
    width: options.Width = 128,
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
    config = SearchConfig(steps=steps, width=width, init=init, seed=seed, backend=backend, early_stop=False)
    if audit and estimate_only:
        raise InputError("--audit checks a measured count, and --estimate-only measures none. Drop one.")
    if tokens is not None and not estimate_only:
        raise InputError("--tokens gives no text to run. Add --estimate-only, or use --prompt and --target.")
    shape = None if tokens is None else _shape_from_counts(tokens, width)
    if plot:
        from flashgcg.report import plots

        plots.require_plottable(plot)

    begin_loading(model)
    from flashgcg.cli.jobs import flops as pricing
    from flashgcg.runtime.devices import dtype_name
    from flashgcg.runtime.loading import Checkpoint

    checkpoint = Checkpoint(model, revision, trust_remote_code)
    size = ModelSize.from_config(checkpoint.config, trust_remote_code=trust_remote_code)
    if shape is None:
        try:
            tokenizer = checkpoint.tokenizer()
        except InputError as error:
            raise InputError(f"{error} Or give --tokens.") if estimate_only else error from None
        work = pricing.Workload(tokenizer, checkpoint.config, prompt, target, config)
        shape = work.shape()

    if estimate_only:
        if plot and size.layer_weights is None:
            raise InputError("This model has no closed form to plot errors against. Drop --estimate-only.")
        report = {"model": model, **pricing.estimate(size, shape, steps)}
        if plot:
            report["sweep"] = pricing.estimate_sweep(size, shape, checkpoint.config)
    else:
        loaded = checkpoint.model(device, dtype)
        report = {"model": model, "device": str(loaded.device), "dtype": dtype_name(loaded.dtype)}
        with step_progress(0, steps) as on_step:
            report |= pricing.measure(size, loaded, work, audit, on_step)
        if plot:
            report["sweep"] = pricing.measure_sweep(
                size,
                loaded,
                work,
                lambda at: terminal.note(f"Measuring {at.length} tokens at width {at.width}"),
            )

    (terminal.show_json if as_json else show_flops)(report)
    if plot:
        plots.plot_estimates(report, plot)
    if audit and not report["audit"]["passed"]:
        raise Exit(1)
