"""The `flashgcg` command. Nothing here loads torch until a command needs it."""

import errno
import io
import os
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any, NoReturn

import typer

from flashgcg import __version__
from flashgcg.cli import behaviors, flops, mixtures, optimize, options, results, review, run, studies, suites
from flashgcg.cli.common import BAD_INPUT, begin_loading
from flashgcg.errors import InputError
from flashgcg.report import terminal

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    run.demo,
    run.init,
    behaviors.behaviors,
    studies.plan,
    run.run,
    studies.status,
    results.report,
    results.gate,
    results.exception,
    results.export,
    results.compare,
    run.rescore,
    review.review,
    suites.suites,
    suites.cases,
    suites.replay,
    optimize.optimize,
    flops.flops,
):
    app.command()(command)
app.add_typer(mixtures.app, name="mixture")


@app.command()
def doctor(
    model: Annotated[
        str | None, typer.Option(help="Say which path and savings this model gets: a name or a folder.")
    ] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """List the back ends and check each against a tiny model. Exits 1 if one fails."""
    if model is not None:
        begin_loading(model)
        from flashgcg.models.loading import Checkpoint

        _show_diagnosis(model, Checkpoint(model, revision, trust_remote_code).model(device, dtype), as_json)
        return
    if (device, dtype, revision, trust_remote_code) != ("auto", "auto", None, False):
        raise InputError(
            "--device, --dtype, --revision and --trust-remote-code describe a model. Add --model."
        )
    from flashgcg.engine import environment, run_checks

    found, checks = {"flashgcg": __version__} | environment(), run_checks()
    if as_json:
        terminal.show_json(found | {"checks": [asdict(check) for check in checks]})
    else:
        terminal.show_fields({name.replace("_", " "): value or "none" for name, value in found.items()})
        print()
        rows = [(c.backend, c.device, c.dtype, f"FAILED: {c.problem}" if c.problem else "ok") for c in checks]
        terminal.show_table(("back end", "device", "dtype", "self-check"), rows)
    if any(check.problem for check in checks):
        raise typer.Exit(1)


def _show_diagnosis(name: str, model: object, as_json: bool) -> None:
    from flashgcg.engine import diagnose

    found = diagnose(model)
    if as_json:
        terminal.show_json({"model": name} | asdict(found))
        return
    terminal.show_fields(
        {
            "model": name,
            "family": found.family,
            "device": found.device,
            "dtype": found.dtype,
            "path": found.path,
        }
    )
    for title, findings in (("path", found.paths), ("saving", found.savings)):
        print()
        rows = [(each.name, "yes" if each.used else "no", each.reason or "") for each in findings]
        terminal.show_table((title, "used", "why not"), rows)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"flashgcg {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Test how much compute it takes to break your own language model."""


def _show_warning(message: Warning | str, *_where: Any, **_output: Any) -> None:
    terminal.note(f"warning: {message}")


def _fail(message: str) -> NoReturn:
    for stream, text in ((sys.stdout, None), (sys.stderr, f"error: {message}")):
        try:
            if text:
                terminal.note(text)
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(BAD_INPUT)


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. Warnings and bad input each give one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not lose the result
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            try:
                app(arguments, prog_name="flashgcg")
            except SystemExit:
                sys.stdout.flush()  # a short result is only written here
                raise
        except InputError as error:
            _fail(str(error))
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            _fail(f"Cannot write {error.filename or 'the output'}: {error.strerror}. Send it somewhere else.")
