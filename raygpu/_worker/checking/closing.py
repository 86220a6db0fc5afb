"""The kernel at the end of a worker's work. A card that began to compute wrongly in mid-run raises no error."""

from __future__ import annotations

from raygpu._core.events import Check, Failed
from raygpu._core.plan import CheckSettings, Plan
from raygpu._core.starting.checks import COMPUTES_WRONGLY
from raygpu._devices.background import in_background
from raygpu._worker.checking import driver_api, probe
from raygpu._worker.checking.cuda_check import CudaCheck
from raygpu._worker.context import context
from raygpu._worker.diagnosing import explanations

_PATIENCE_S = 10.0  # running out of it ends nothing: it only has the card tried in a fresh process


def try_cards(plan: Plan, check: Check) -> Failed | None:
    if plan.mode == "off":
        return None
    library = plan.settings.library
    if plan.mode == "subprocess" and context.machine and not probe.is_started():
        settings = CheckSettings(timeout_s=plan.settings.timeout_s, kernel_timeout_s=_PATIENCE_S, library=library)
        faults = CudaCheck(context.machine, list(check.devices), settings).in_children()
        texts = [each.finding.found for each in faults if each.finding.code in ("device-fault", "check-timeout")]
        return (
            Failed(check.attempt, "end", texts[0], None, True, computed_wrongly=COMPUTES_WRONGLY in texts[0])
            if texts
            else None
        )
    ordinals = [each.ordinal for each in check.devices]
    started = filter(probe.has_context if library == "torch" else driver_api.has_context, ordinals)
    try:
        kernels = in_background(lambda: [probe.wrong_result(each, library) for each in started], _PATIENCE_S)
        results = kernels.result() if kernels.done() else None
    except Exception as error:
        failed = explanations.explain(error, plan, check, "end")
        return failed if failed and failed.suspects_card else None  # a full card is not a faulty one
    if results is None:
        return Failed(check.attempt, "end", "the kernel did not return", suspects_card=True)
    wrong = next(filter(None, results), None)
    return Failed(check.attempt, "end", wrong, suspects_card=True, computed_wrongly=True) if wrong else None
