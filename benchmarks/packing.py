"""Sweeps that fill their cards. A trial's kernels are `torch.cuda._sleep`, which keeps a real card busy too."""

import random
import time

from benchmarks.bench import case

WHOLE, AUTO = "plain Ray, `gpu: 1`", '`"auto"`'
_STEP_S = 0.1


def by_hand(share):
    return f"plain Ray, `gpu: {share}`"


def trial(config):
    """Holds a share of the card's memory, and for `duty` of each step its compute."""
    import torch

    total = torch.cuda.get_device_properties().total_memory
    kept = torch.empty(int(config["size"] * total), dtype=torch.uint8, device="cuda")
    for _ in range(int(config["seconds"] / _STEP_S)):
        batch = torch.empty(1024, device="cuda")
        torch.cuda._sleep(int(config["duty"] * _STEP_S * 1e9))
        torch.cuda.synchronize()
        time.sleep((1 - config["duty"]) * _STEP_S)
    return {"bytes": len(kept) + len(batch)}


def sweep(bench, variant, sizes, cards=2, **config):
    from ray import tune

    bench.connect(cards)
    options = {
        "param_space": {"size": tune.grid_search(sizes), **config},
        "run_config": tune.RunConfig(storage_path=str(bench.folder), verbose=0),
    }
    start = time.perf_counter()
    if variant == AUTO:
        from raygpu import gpu_tuner

        tuner = gpu_tuner(trial, resources={"gpus_per_worker": "auto"}, **options)
    else:
        tuner = tune.Tuner(tune.with_resources(trial, {"gpu": float(variant.split()[-1].strip("`"))}), **options)
    lost, wall = len(tuner.fit().errors), time.perf_counter() - start
    restarts = sum(bool(each.restarts) for each in tuner.gpu_report.attempts) if variant == AUTO else 0
    return {"wall time, s": wall, "trials lost": lost, "restarts": restarts}


@case(variants=(WHOLE, by_hand(0.25), AUTO), rounds=2, cards=2)
def small_trials(bench, variant):
    """32 trials of 12 s on two cards, each with 7% of a card's memory and 10% of its compute"""
    return sweep(bench, variant, [0.07] * 32, seconds=12, duty=0.1)


@case(variants=(by_hand(0.5), by_hand(0.33), AUTO), rounds=2, cards=2)
def tenfold(bench, variant):
    """20 trials of 20 s on two cards, with 4.5% to 45% of a card's memory and 10% of its compute"""
    sizes = [0.045 * 10 ** (step / 19) for step in range(20)]
    random.Random(0).shuffle(sizes)
    return sweep(bench, variant, sizes, seconds=20, duty=0.1)


@case(variants=(WHOLE, AUTO), rounds=2, cards=2)
def saturating(bench, variant):
    """8 trials of 12 s on two cards, each with 7% of a card's memory and all of its compute"""
    return sweep(bench, variant, [0.07] * 8, seconds=12, duty=1)


@case(variants=("100", "1000", "10000"), rounds=3, cards=0)
def packing_policy(bench, variant):
    """The packer alone, on a modelled sweep of so many trials on four cards"""
    import sys

    from tests import testbed

    sys.path.insert(0, str(testbed.ROOT / "tests"))
    from sweep_model import Gpu, Model, Trial

    numbers, spent = random.Random(0), []

    def timed(method):
        def call(*arguments, **options):
            start = time.process_time()
            result = method(*arguments, **options)
            spent.append(time.process_time() - start)
            return result

        return call

    trials = [Trial(int(500 * 10 ** numbers.random()), numbers.uniform(10, 30)) for _ in range(int(variant))]
    model = Model(trials, [Gpu() for _ in range(4)])
    for name in "add", "poll", "take", "accept", "remove":
        setattr(model.sweep, name, timed(getattr(model.sweep, name)))
    assert {each.outcome for each in model.run().trials} == {"finished"}
    return {"CPU time for a trial, ms": sum(spent) / len(trials) * 1000}
