"""`raygpu doctor`: will a job get a working GPU here, and if not, why?"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from raygpu._devices.ids import parse_ids
from raygpu._devices.mask import MASK
from raygpu._devices.sizes import rough_size
from raygpu.errors import FAULTS, Finding, RayGpuError, describe, listed

if TYPE_CHECKING:
    from raygpu._devices.ids import Ids
    from raygpu._worker.checking.doctor import NodeHealth, Progress

_CONNECT_S = 5
_HEADER = ("GPU", "CUDA", "UUID", "Model", "Free", "Held by", "Verdict")
_STYLES = {"ok": "green", "busy": "yellow", "not granted": "dim", "not checked": "dim", **dict.fromkeys(FAULTS, "red")}


def _ids(context: click.Context, option: click.Parameter, value: str | None) -> Ids | None:
    try:
        return None if value is None else parse_ids(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.option("--device-ids", metavar="IDS", callback=_ids, help="Touch only these cards: 2,3 or UUIDs.")
@click.option("--address", metavar="ADDRESS", help='Check every node of this Ray cluster: HOST:PORT, or "auto".')
@click.option(
    "--check-timeout-s",
    type=click.FloatRange(0, 86_400, min_open=True),
    metavar="SECONDS",
    default=30,
    show_default=True,
    help="After this long a CUDA call counts as hung.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with `ok` and `findings`.")
def doctor(device_ids: Ids | None, address: str | None, check_timeout_s: float, as_json: bool) -> None:
    """Check every card as a worker would, and say what is wrong.

    The exit status is 0 when all is usable, and 1 when not.
    """
    from raygpu._worker.checking import doctor

    findings: list[Finding] = []
    notes: list[str] = []
    nodes: list[NodeHealth] = []
    # Ray and a broken torch may print, and standard output is for the answer alone.
    with contextlib.redirect_stdout(sys.stderr), _progress("nodes" if address else "cards") as progress:
        try:
            if address is None:
                nodes = [doctor.of_this_machine(os.environ.get(MASK), device_ids, check_timeout_s, progress)]
            else:
                nodes, findings, notes = _of_cluster(address, device_ids, check_timeout_s, progress)
        except RayGpuError as error:
            findings = list(error.findings)
    findings += [finding for each in nodes for finding in each.findings]
    ok = bool(nodes) and not findings
    if as_json:
        answer = {
            "ok": ok,
            "findings": list(map(asdict, findings)),
            "notes": notes,
            "nodes": list(map(_data, nodes)),
        }
        click.echo(json.dumps(answer, indent=1))
    else:
        _show(nodes, findings, notes)
    sys.exit(not ok)


def _of_cluster(address: str, ids: Ids | None, timeout_s: float, progress: Progress) -> Any:
    import ray

    from raygpu._driver.doctor import of_cluster
    from raygpu._driver.start import init
    from raygpu._ray import private

    try:
        address = private.found_address() if address == "auto" else address  # a crashed head leaves its address behind
        if not address.startswith("ray://"):
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or "://" in host or int(port) > 65535:
                raise ValueError("give the head's HOST:PORT, as `ray start` prints it.")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()  # Ray would try for minutes
        init(address=address, logging_level="error", log_to_driver=False)
        return of_cluster(ids, timeout_s, progress)
    except (OSError, ValueError) as error:
        return [], [], [f"No Ray cluster answers at {address!r}: {error}"]
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _progress(things: str) -> Iterator[Progress]:
    """One line that is rewritten in place. It uses no thread, because the checks fork."""
    from rich.console import Console
    from rich.live import Live

    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Live("Starting...", console=Console(stderr=True, highlight=False), **options) as live:  # type: ignore[arg-type]
        yield lambda done, count: live.update(f"Checking {things}: {done} of {count} done", refresh=True)


def _data(health: NodeHealth) -> dict[str, Any]:
    machine = health.machine
    return {
        "node": machine.host,
        "torch": asdict(health.build),
        "driver": machine.inventory.driver,
        "mask": machine.mask,
        "slurm_job": machine.slurm_job,
        "in_container": machine.in_container,
        "counts": health.counts,
        "notes": health.notes,
        "cards": [
            {
                "device": row.card.id,
                "cuda_number": row.cuda_number,
                "uuid": row.card.uuid,
                "model": row.card.name,
                "free_memory": row.card.free,
                "holders": list(map(asdict, row.card.holders)),
                "verdict": row.verdict,
            }
            for row in health.rows
        ],
    }


def _facts(health: NodeHealth) -> dict[str, str]:
    build, machine, inventory = health.build, health.machine, health.machine.inventory
    kind = f"CUDA {build.cuda}" if build.cuda else f"ROCm {build.hip}" if build.hip else "CPU only"
    newest = f", up to CUDA {inventory.cuda // 1000}.{inventory.cuda % 1000 // 10}" if inventory.cuda else ""
    gpus = "with" if machine.slurm_gave_gpus else "without"
    context = [f"Slurm job {machine.slurm_job}, {gpus} GPUs"] * bool(machine.slurm_job)
    return {
        "torch": f"{build.version} ({kind})" if build.version else "cannot be imported",
        "driver": f"{inventory.driver}{newest}" if inventory.driver else inventory.error or inventory.state,
        "mask": f"{MASK} is not set" if machine.mask is None else f"{MASK}={machine.mask!r}",
        "context": ", ".join(context + ["in a container"] * machine.in_container) or "neither Slurm nor a container",
    }


def _show(nodes: list[NodeHealth], findings: list[Finding], notes: list[str]) -> None:
    from raygpu.cli.terminal import console, show, show_table

    out = console()
    for health in nodes:
        show(out, health.machine.host, "bold")
        for name, fact in _facts(health).items():
            show(out, f"  {name:8}{fact}")
        show(out)
        if health.rows:
            rows = [
                (
                    c.id,
                    row.cuda_number,
                    c.uuid and c.uuid[:12],
                    c.name,
                    None if c.free is None else rough_size(c.free),
                    listed(c.holders, 2),
                    row.verdict,
                )
                for row in health.rows
                for c in [row.card]
            ]
            show_table(out, _HEADER, rows, _STYLES)
            show(out)
        for note in health.notes:
            show(out, f"{note}\n")
    for note in notes:
        show(out, f"{note}\n")
    verdicts = [row.verdict for health in nodes for row in health.rows]
    if findings:
        show(out, f"{describe(findings, most=len(findings))}\n")
    if nodes:
        good, busy = verdicts.count("ok"), verdicts.count("busy")
        passed = f"{good} GPU{'s' * (good != 1)} passed the check" + (
            f", and {busy} busy went unchecked." if busy else "."
        )
        show(out, passed, "red" if findings else "green")
