"""`raygpu doctor --deep` on one simulated machine, and the search for a broken link."""

import itertools
import os

import pytest
from test_doctor import column, doctor
from testbed import A100

from raygpu._core.links import AllReduce, Remedy, examine
from raygpu._worker.checking import stress


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(stress, "_SECONDS_A_TYPE", 0.05)


def test_wrong_products_and_a_slow_gpu_are_named_and_only_free_allowed_gpus_are_loaded(sim):
    slow, taken = {"clock_event_reasons": 0x48, "pcie_width": 4}, {"foreign": [{"pid": 4242, "mib": 100}]}
    sim.machine([{}, slow, {"speed": 0.9}, {"kernel": "wrong_product"}, {**A100, "speed": 0.1}, taken, {}])
    answer = doctor("--deep", "--json", "--device-ids", "0-5", status=1)
    assert column(answer, "verdict") == ["ok", "slow-gpu", "ok", "device-fault", "ok", "ok", "not checked"]
    speeds, (node,) = column(answer, "speed"), answer["nodes"]
    assert list(speeds[0]["teraflops"]) == ["float32", "float16", "bfloat16"]
    assert (speeds[1]["pcie"], speeds[1]["throttle_reasons"][0]) == ("gen 3 x4 of x16", "hardware slowdown")
    assert "50% of the speed" in answer["findings"][1]["found"]
    assert (node["links"]["members"], node["links"]["error"]) == (["GPU 0", "GPU 1", "GPU 2", "GPU 4"], None)
    assert "left out GPU 5" in node["notes"][0]
    assert (len(sim.events("context", gpu=5)), 6 in sim.cards(), sim.events("init", pid=os.getpid())) == (1, False, [])
    assert "GPU 3 had a device-fault" in doctor()


@pytest.mark.parametrize("library", ["cuBLAS", "cuDNN"])
def test_a_broken_library_passes_the_quick_check_only(sim, library):
    sim.machine(1, broken_library=library.lower())
    doctor()
    assert f"{library} does not work" in doctor("--deep", status=1)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"gpus": [{}, {"broken_peers": [2]}, {}]}, ["GPU 1 and GPU 2 alone", "export NCCL_P2P_DISABLE=1 "]),
        ({"gpus": 2, "small_shm": True}, ["shared memory segment", "export NCCL_SHM_DISABLE=1 ", "--shm-size"]),
    ],
    ids=["peer-to-peer", "shm"],
)
def test_a_broken_link_is_named_with_the_setting_that_mends_it(sim, machine, words):
    sim.machine(**machine)
    text = doctor("--deep", "--check-timeout-s", "4", status=1)
    assert [each for each in ["[broken-link]", *words] if each not in text] == []
    assert not any(os.path.exists(f"/proc/{each['pid']}/fd/0") for each in sim.events("hang"))


REMEDIES = [Remedy({name: "1"}, "") for name in "AB"]


@pytest.mark.parametrize("count", [3, 4, 7, 8])
def test_whichever_pair_is_broken_it_is_found(count):
    for broken in itertools.combinations(range(count), 2):

        def attempt(groups, variables, broken=broken):
            assert len({*itertools.chain(*groups)}) == sum(map(len, groups)), "a GPU is in two groups at once"
            return [AllReduce("hangs." if {*broken} <= {*each} and "B" not in variables else None) for each in groups]

        links = examine(list(map(str, range(count))), attempt, REMEDIES, print)
        assert (links.pair, links.remedy) == (tuple(map(str, broken)), REMEDIES[1])


@pytest.mark.parametrize(("failures", "words"), [(1, None), (99, "None of these helps: A=1; B=1.")])
def test_no_setting_gets_the_credit_for_chance_or_for_nothing(failures, words):
    errors = itertools.chain(["hangs."] * failures, itertools.repeat(None))
    finding = examine("xy", lambda *_: [AllReduce(next(errors))], REMEDIES, print).finding
    assert finding.found.endswith(words) if words else finding is None
