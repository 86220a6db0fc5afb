"""Plain tasks, actors, and groups through real Ray. `test_dispatch.py` has the decisions, with no Ray."""

import asyncio
import os
import time
import warnings
from dataclasses import dataclass

import pytest
import ray
import torch
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from workloads import note, notes, until

import raygpu
from raygpu import RayGpuError, RayGpuWarning

pytestmark = pytest.mark.ray


def total(count=4, device="cuda"):
    return int((torch.arange(count, device=device) + 1).cpu().sum())


def gpu_task(function, **options):
    return ray.remote(**{"num_gpus": 1, **options})(function)


@dataclass
class Model:
    def __init__(self, log=None):
        self.total = total()
        if log:
            note(log, "made")

    def ask(self):
        self.__init__()
        return self.total, ray.get_gpu_ids()

    def crash(self):
        os._exit(1)


def attempts():
    return raygpu.tasks_report().attempts


def test_every_kind_of_work_keeps_to_the_allowed_cards_of_a_running_cluster(sim, cluster, capfd):
    raygpu.init(device_ids=[2, 3], guard_tasks=True)

    def counting(count):
        yield from (total(each) for each in range(count))

    class Waiter:
        async def __init__(self, count=4):
            await asyncio.sleep(0)
            self.count = count

        async def ask(self):
            return total(self.count)

    @ray.remote
    def nested():
        return ray.get(gpu_task(total).remote(3))

    assert ray.get([gpu_task(total).remote(count=n) for n in range(4)]) == [0, 1, 3, 6]
    assert ray.get([ray.remote(total).options(num_gpus=0.5).remote(ray.put(2)) for _ in range(6)]) == [3] * 6
    assert ray.get(gpu_task(lambda: total() + total(device="cuda:1"), num_gpus=2).remote()) == 20
    assert ray.get(list(gpu_task(counting).remote(3))) == [0, 0 + 1, 3]
    assert ray.get(nested.remote()) == 6
    # A script that a task starts is a job of its own. With a runtime_env, every new worker would import Ray twice.
    assert ray.get(ray.remote(lambda: os.environ["RAYGPU_JOB_DEVICE_IDS"]).remote()) == "[[2, 3], null]"
    assert not ray.get_runtime_context().runtime_env
    waiter = ray.remote(num_gpus=0.5)(Waiter).remote()
    assert ray.get(waiter.ask.remote()) == 10
    del waiter

    group = placement_group([{"GPU": 1, "CPU": 1}] * 2)
    ray.get(group.ready())
    waiting = placement_group([{"GPU": 1}])
    assert not waiting.wait(0.1)
    ray.util.remove_placement_group(waiting)
    inside = ray.remote(num_gpus=1)(Model).options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 1))
    assert ray.get(inside.remote().ask.remote()) in [(10, [2]), (10, [3])]
    ray.util.remove_placement_group(group)
    until(lambda: ray.available_resources().get("GPU") == 4)

    ray.shutdown()
    assert sim.cards() == {2, 3}
    assert raygpu.tasks_report().summary()[0].startswith("13 tasks and 2 actors ran on GPU 2, 3")
    assert not [each.findings for each in attempts() if each.findings]
    assert [
        line for line in capfd.readouterr().err.splitlines() if not any(w in line for w in ("INFO", "raygpu"))
    ] == []


@pytest.mark.smoke
def test_work_that_has_not_begun_moves_off_a_card_that_computes_wrongly(sim, cluster, capfd):
    sim.change(0, kernel="wrong_result")
    raygpu.init(device_ids=[0, 1], guard_tasks=True)

    def logged(log):
        note(log, "ran")
        return total()

    assert ray.get([gpu_task(logged, max_retries=0).remote(os.path.abspath("log")) for _ in range(4)]) == [10] * 4
    assert notes("log") == ["ran"] * 4
    assert sim.cards() == {0, 1}
    ray.shutdown()

    raygpu.init(device_ids=[0, 1], guard_tasks=True)
    model = ray.remote(num_gpus=1)(Model).remote(os.path.abspath("actor"))
    asked = []
    until(lambda: asked.append(model.__ray_ready__.remote()) or notes("actor"))  # also while it moves
    assert ray.get(model.ask.remote()) == (10, [1])
    assert notes("actor") == ["made"]
    assert not ray.get(model.__ray_call__.remote(lambda _: ray.get_runtime_context().was_current_actor_reconstructed))
    assert len(set(ray.get(asked))) == 1
    assert (attempts()[0].cards[0].device, attempts()[0].started) == (0, False)
    assert "died" not in capfd.readouterr().err


def test_retries_cancellation_names_and_lifetimes_are_rays(sim, cluster):
    raygpu.init(device_ids=[2, 3], guard_tasks=True, namespace="ours")

    def failing(log, error):
        note(log, total())
        if error is None:
            os._exit(1)
        raise error

    cases = {
        "crash-0": (None, {"max_retries": 0}, ray.exceptions.WorkerCrashedError, 1),
        "crash-1": (None, {"max_retries": 1}, ray.exceptions.WorkerCrashedError, 2),
        "error": (KeyError, {}, KeyError, 1),
        "listed": (KeyError, {"max_retries": 1, "retry_exceptions": [KeyError]}, KeyError, 2),
        "unlisted": (OSError, {"retry_exceptions": [KeyError]}, OSError, 1),
    }
    futures = {log: gpu_task(failing, **case[1]).remote(os.path.abspath(log), case[0]) for log, case in cases.items()}
    for log, (_, _, error, runs) in cases.items():
        with pytest.raises(error):
            ray.get(futures[log])
        assert len(notes(log)) == runs, log
    with pytest.raises(TypeError, match="missing a required argument"):
        gpu_task(failing).remote()

    remote = ray.remote(num_gpus=1)(Model)
    named, mortal = (
        remote.options(name="named", max_restarts=1, get_if_exists=True).remote(),
        remote.remote(os.path.abspath("mortal")),
    )
    assert ray.get(remote.options(name="named", get_if_exists=True).remote().ask.remote())[0] == 10
    ray.get(mortal.ask.remote())
    queued, follower = gpu_task(failing).remote(os.path.abspath("cancelled"), KeyError), gpu_task(total).remote()
    ray.cancel(queued)
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(queued)
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(mortal.crash.remote())
    assert (ray.get(follower), notes("mortal"), notes("cancelled")) == (10, ["made"], [])
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(named.crash.remote())
    assert ray.get(ray.get_actor("named").ask.options(max_task_retries=-1).remote())[0] == 10
    del named
    until(lambda: not ray.util.list_named_actors())

    remote.options(name="lasting", lifetime="detached").remote()
    ray.shutdown()
    ray.init(namespace="ours")
    lasting = ray.get_actor("lasting")
    assert ray.get(lasting.ask.remote())[0] == 10
    ray.kill(lasting)
    assert sim.cards() == {2, 3}


def test_what_can_never_start_is_refused_and_use_without_a_reservation_is_named(sim, cluster):
    raygpu.init(device_ids=[3], guard_tasks=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RayGpuWarning)
        with pytest.raises(RayGpuError, match="insufficient-resources"):
            ray.get(gpu_task(total, num_gpus=2).remote())
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(gpu_task(total, num_gpus=5).remote())
        assert ray.get(ray.remote(torch.cuda.get_device_name).remote()) == "Tesla T4"
        time.sleep(0.5)
        assert "not-assigned" not in [getattr(each.message, "code", None) for each in caught]
        widening = ray.remote(max_calls=1)(lambda: os.environ.update(CUDA_VISIBLE_DEVICES="0") or total())
        assert ray.get([widening.remote() for _ in range(2)]) == [10, 10]
        ray.shutdown()
    codes = [each.message.code for each in caught if each.category is RayGpuWarning]
    assert codes == ["insufficient-resources", "insufficient-resources", "not-assigned"]
    assert sim.cards() == {3}
