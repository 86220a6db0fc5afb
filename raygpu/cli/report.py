"""`raygpu report`: a run's record, as a table or a page."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raygpu._devices.sizes import MIB, rough_size
from raygpu.errors import FAULTS, describe, printable

if TYPE_CHECKING:
    from raygpu.report import GpuReport

_HEADER = ("Worker", "Node", "GPU", "Start", "Ran", "Check", "Retries", "Peak", "Used", "Outcome")


@click.command()
@click.argument("run_folder")
@click.option("--html", metavar="FILE", help="Write one self-contained page with a timeline, in place of the table.")
def report(run_folder: str, html: str | None) -> None:
    """Show which worker of a run had which card, and what went wrong.

    RUN_FOLDER is a path or a storage URI; the report file itself will do too.
    """
    from raygpu.cli import timeline
    from raygpu.report import FILE_NAME

    path, mark, options = run_folder.partition("?") if "://" in run_folder else (os.path.expanduser(run_folder), "", "")
    title = _without_credentials(path if "://" in path else run_folder)
    if not (os.path.isfile(path) or path.endswith(FILE_NAME)):
        path = posixpath.join(path, FILE_NAME)
    shown = _without_credentials(path)
    try:
        record = _read(path + mark + options)
    except FileNotFoundError:
        raise click.ClickException(f"there is no {shown!r}. Give the run's folder, STORAGE_PATH/NAME.") from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot read {shown!r}: {printable(_without_credentials(str(error)))}") from None
    if html is None:
        _show(record)
        return
    try:
        if os.path.exists(html) and os.path.exists(path) and os.path.samefile(html, path):
            raise click.ClickException(f"{html!r} is the report itself; choose another name for the page.")
        Path(html).write_text(timeline.page(record, title), encoding="utf-8", errors="replace")
    except OSError as error:
        raise click.ClickException(f"cannot write {html!r}: {error.strerror}") from None


def _without_credentials(text: str) -> str:
    """A URI may hold a key, as in s3://id:key@bucket, and a page gets passed around."""
    return re.sub(r"(\w+://)[^/@:]*:[^@]*@", r"\1", text)


def _read(path: str) -> GpuReport:
    from raygpu.report import MAX_BYTES, GpuReport, refuse_large

    if "://" not in path:
        refuse_large(os.path.getsize(path))
        with open(path, "rb") as file:
            # A pipe has no size to go by, and one read of the limit would allocate all of that.
            return GpuReport.parse(b"".join(islice(iter(lambda: file.read(MIB), b""), MAX_BYTES // MIB + 1)))
    import pyarrow.fs

    from raygpu._driver import report_file

    return report_file.read(*pyarrow.fs.FileSystem.from_uri(path))


def _rows(record: GpuReport) -> Iterator[tuple[object, ...]]:
    from raygpu.cli.timeline import duration, outcome, worker

    origin = min((each.start for each in record.runs), default=0)
    for each in sorted(record.attempts, key=lambda attempt: attempt.start):
        peak = max((card.peak_memory or 0 for card in each.cards), default=0)
        yield (
            worker(each),
            each.node,
            ",".join(str(card.device) for card in each.cards),
            f"+{duration(each.start - origin)}",
            duration(each.end - each.start) if each.end and each.started else None,
            None if each.check_s is None else duration(each.check_s),
            each.retries,
            rough_size(peak) if peak else None,
            ",".join(card.used for card in each.cards) if each.started else None,
            outcome(each),
        )


def _show(record: GpuReport) -> None:
    from raygpu.cli.terminal import console, show, show_table
    from raygpu.cli.timeline import all_findings, heading

    out = console()
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    show(out, printable(f"{record.spec!r}; {versions}"))
    for run in record.runs:
        show(out, printable(f"{heading(run)}. {run.plan}".strip()))
    show(out)
    if record.attempts:
        show_table(out, _HEADER, _rows(record), {**dict.fromkeys([*FAULTS, "failed"], "red"), "gpu-unused": "yellow"})
        show(out)
    if findings := all_findings(record):
        show(out, f"{describe(findings, most=20)}\n")
    show(out, "\n".join(record.summary()) or "No worker ran on a GPU.")
