"""The decisions on plain tasks and actors, with no Ray."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from task_model import Model

from raygpu._core.tasks.calls import MOST_MOVES
from raygpu._core.tasks.turns import slots
from raygpu._driver.rays_lines import RaysLines
from raygpu._driver.run import Run
from raygpu._driver.settings import Settings
from raygpu._tasks import checked, install, to_driver
from raygpu._tasks.context import GuardedJob, context
from raygpu._views import timeline


def test_tasks_take_turns_on_the_allowed_cards_and_never_land_on_another():
    model = Model()
    jobs = model.submit(10, seconds=20)
    model.run()
    assert sorted(card for each in jobs for card in each.runs) == [2] * 5 + [3] * 5
    assert not model.dispatcher.moved and model.lines() == []
    assert model.clock.now - 1000 < 5 * 22
    assert model.decoy_s < 10 and not model.cluster.held


def test_with_every_card_allowed_no_decoy_is_laid():
    model = Model(allowed=range(4))
    model.submit(20)
    assert model.run().cluster.laid == 0


@pytest.mark.parametrize("tickets", [True, False])
@pytest.mark.parametrize("gpus", [1, 0.25])
def test_work_moves_off_a_bad_card_and_runs_once(tickets, gpus):
    model = Model(allowed=(0, 1), cards=2, faults={0: "device-fault"}, tickets=tickets)
    jobs = model.submit(12, gpus=gpus)
    model.run()
    assert [each.runs for each in jobs] == [[1]] * 12
    assert "avoiding the card" in model.lines()[0]


def test_a_task_that_ray_retries_onto_a_colleagues_card_moves_before_any_check():
    model = Model(tickets=False)
    jobs = model.submit(3)
    model.run()
    assert [each.state for each in jobs] == ["finished"] * 3 and model.checked_on == {2, 3}


@pytest.mark.parametrize(("moves", "code"), [(MOST_MOVES - 1, None), (MOST_MOVES, "forbidden-device")])
def test_a_task_that_has_used_up_its_moves_fails_by_name(moves, code):
    model = Model(tickets=False)
    (job,) = model.submit(1)
    model.place()
    assert job.card not in (2, 3)
    model.ask(job, moves=moves)
    model.run()
    assert (job.error and job.error.code) == code


def test_with_no_card_left_every_call_ends_with_the_cause():
    model = Model(faults={2: "device-fault", 3: "device-fault"})
    jobs = model.submit(100)
    model.run()
    assert not any(each.runs for each in jobs)
    assert {each.error.code for each in jobs if each.error} == {"device-fault"} == {model.dispatcher.refusal.code}
    assert {each.state for each in jobs} == {"error", "cancelled"}
    assert model.checked_on == {2, 3} and model.warnings() == ["device-fault"]


def test_a_wait_for_a_colleague_is_said_lays_no_decoys_again_and_again_and_can_time_out():
    model = Model(wait_timeout_s=50)
    model.cluster.colleagues = {2, 3}
    (job,) = model.submit()
    model.run(45)
    assert [line.partition(":")[2] for line in model.lines()] == [" task f they are busy."] * 2
    assert model.cluster.laid <= 10 and model.cluster.expected.total() == 1
    model.run()
    assert (job.state, model.warnings()) == ("cancelled", ["wait-timeout"])


def test_a_slow_start_is_no_wait():
    model = Model(wait_timeout_s=5)
    jobs = model.submit(4, start_s=200)
    assert model.run().lines() == [] and {each.state for each in jobs} == {"finished"}


def test_a_pools_surplus_actor_is_named_once_and_never_times_out():
    model = Model(wait_timeout_s=5)
    jobs = model.submit(3, kind="actor", seconds=200)
    assert len(model.run().lines()) == 1 and {each.state for each in jobs} == {"finished"}


def test_cancelled_tasks_hold_nobody_up():
    model = Model()
    jobs = model.submit(200)
    for job in jobs[:-1]:
        model.cancel(job.call.key)
    model.run(3)
    assert jobs[-1].state == "finished"


@pytest.mark.parametrize(
    ("uses", "warnings"),
    [(["no"], 1), (["no"] * 9, 1), (["no", "yes"], 0), (["yes"] + ["no"] * 9, 0), (["unknown"], 0)],
)
def test_a_function_leaves_its_card_unused_only_if_none_of_its_calls_uses_it(uses, warnings):
    model = Model(allowed=[2])
    for used in uses:
        model.submit(used=used)
    assert model.run().warnings() == ["gpu-unused"] * warnings


def test_the_record_of_many_tasks_stays_small_and_counts_them_all():
    model = Model(allowed=range(4), tickets=False)
    model.submit(3000, seconds=0, start_s=0, gpus=0.25)
    report = model.run().record.report
    assert len(report.attempts) <= 4 * 20 and sum(each.calls for each in report.attempts) == 3000
    assert report.summary()[0] == "3,000 tasks ran on GPU 0, 1, 2, 3 on host."
    assert " calls)" in timeline.page(report, "")
    assert not model.session._inbox.launches and not model.record._attempts


@pytest.mark.parametrize("seed", range(30))
def test_with_random_work_faults_and_colleagues_each_call_runs_once_on_a_good_allowed_card(seed):
    numbers = random.Random(seed)
    allowed = numbers.sample(range(5), numbers.randint(2, 5))
    bad = {allowed[0]: numbers.choice(["device-fault", "no-device"])} if numbers.random() < 0.6 else {}
    model = Model(allowed, 5, bad, tickets=numbers.random() < 0.7)
    for _ in range(8):
        model.submit(numbers.randint(1, 5), gpus=numbers.choice([1, 0.5, 0.3]), seconds=numbers.choice([0, 1, 9]))
        model.cluster.colleagues = set(numbers.sample(range(5), 2)) - {each.card for each in model.placed}
        model.run(numbers.uniform(0.1, 5))
    model.cluster.colleagues = set()
    model.run()
    assert all(len(each.runs) == 1 and each.runs[0] in set(allowed) - set(bad) for each in model.jobs)
    assert model.checked_on <= set(allowed) and not model.cluster.held


@pytest.mark.parametrize(
    ("room", "gpus", "count"),
    [([0.5, 0.5], 0.3, 2), ([0.5, 0.5], 1, 0), ([1, 1, 1], 2, 1), ([1, 0.1], 0.25, 4), ([1], 1 / 3, 3)],
)
def test_a_share_cannot_span_cards(room, gpus, count):
    assert slots({("node", str(n)): each for n, each in enumerate(room)}, gpus) == count


def test_ray_is_not_left_to_call_a_move_a_crash_or_to_count_the_spare_retries():
    model = Model(tickets=False)
    model.submit()
    lines = RaysLines(model.run().dispatcher)
    retry = "Task {} failed. There are 53 retries remaining, so the task will be retried. Error: "
    assert lines.mended("A worker died. Worker ID: 3fa9") is lines.mended(retry.format("f")) is None
    assert "53" not in lines.mended(retry.format("f"))
    for line in "A worker died. Worker ID: another", retry.format("on_the_cpu"):
        assert lines.mended(line) == line


def test_only_code_that_computes_with_torch_alone_needs_a_gpu_build_of_it():
    names = {"torch": torch, "Linear": torch.nn.Linear, "Booster": type("Booster", (), {"__module__": "xgboost.core"})}
    cases = {"torch.ones(1)": True, "Linear(1, 1)": True, "Booster(torch.load(''))": False, "print()": False}
    assert {code: checked._uses_torch([eval(f"lambda: {code}", names)]) for code in cases} == cases


def test_rays_own_sweep_is_named_as_unguarded_whatever_other_runs_are_open(monkeypatch):
    def is_named(module):
        named = []
        monkeypatch.setattr(to_driver, "unguarded", lambda what, why: named.append(what))
        assert not eval("ask()", {"__name__": module, "ask": install._is_for_the_guard})
        return bool(named)

    monkeypatch.setattr(context, "job", GuardedJob("job", "worker", is_limited=False))
    monkeypatch.setattr("raygpu._driver.run.driver.has_run", False)
    with Run(Settings(None)) as run, ThreadPoolExecutor(1) as other_thread:
        assert not is_named("ray.air.execution")
        assert other_thread.submit(is_named, "ray.air.execution").result()
        run.outlive_call(other_thread)  # as an algorithm's does
        assert is_named("ray.air.execution")
        assert not other_thread.submit(is_named, "ray.rllib.env").result()
        assert not is_named("ray.train._internal")
    assert is_named("ray.rllib.env")
