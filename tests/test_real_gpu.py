"""On real cards, outside the simulator. These use the first card that the mask grants."""

import functools
import json
import os
import subprocess
import sys

import pytest
from testbed import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.ray]


@pytest.fixture
def real(sim):
    """A function that runs Python on the real machine, and the doctor's entry for the card to use."""
    if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"])):
        pytest.skip("needs a real NVIDIA GPU")
    run = functools.partial(subprocess.run, env=sim.outside, capture_output=True, text=True)
    answer = json.loads(run([sys.executable, "-m", "raygpu", "doctor", "--json"]).stdout)
    cards = [card for card in answer["nodes"][0]["cards"] if card["verdict"] != "not granted"]
    if not cards or not answer["nodes"][0]["torch"]["cuda"]:
        pytest.skip("needs a real NVIDIA GPU, and a CUDA build of torch")
    assert cards[0]["verdict"] == "ok", answer["findings"]
    return lambda *arguments: run([sys.executable, *arguments], check=True), cards[0]


@pytest.mark.parametrize("example", ["tune_digits.py", "rllib_ppo.py", "rllib_policies_tune.py"])
def test_the_examples_run_on_the_named_card(real, example):
    run, card = real
    done = run(ROOT / "examples" / example, card["uuid"])
    assert f"ran on GPU {card['device']} on" in done.stderr
    assert "Peak GPU memory" in done.stderr
    assert "gpu-unused" not in done.stderr


def test_the_quick_start_trains_on_a_card(real):
    assert "Trained on: GPU" in real[0](ROOT / "examples/quickstart.py").stdout


def test_the_check_leaves_no_memory_in_torch_and_opens_the_named_card(real):
    script = """
import sys, ray, raygpu
raygpu.init(device_ids=sys.argv[1])
@ray.remote(num_gpus=1)
def look():
    import torch
    device = raygpu.get_device()
    return f"GPU-{torch.cuda.get_device_properties(device).uuid} {torch.cuda.memory_reserved(device)}"
print(ray.get(look.remote()))
"""
    run, card = real
    assert run("-c", script, str(card["device"])).stdout.split()[-2:] == [card["uuid"], "0"]


MID_RUN = """
import sys, tempfile, torch, raygpu
from ray import tune

def trial(config):
    weights = torch.ones(2, 4, device="cuda")
    if config["case"] == "assert":
        torch.nn.functional.embedding(torch.tensor([9], device="cuda"), weights).cpu()
    elif config["case"] == "memory":
        torch.empty(1 << 40, device="cuda")
    else:
        torch.cuda._sleep(10**12)  # a kernel that spins for minutes
        torch.cuda.synchronize()

with tempfile.TemporaryDirectory() as folder:
    tuner = raygpu.gpu_tuner(
        trial,
        resources={"device_ids": sys.argv[1], "stall_timeout_s": 10, "max_restarts": 0},
        param_space={"case": tune.grid_search(["assert", "memory", "spin"])},
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    )
    tuner.fit()
print("CODES", *(finding.code for each in tuner.gpu_report.attempts for finding in each.findings))
"""
MID_RUN_CODES = "CODES kernel-error out-of-memory stalled"


def test_an_assert_a_full_card_and_a_kernel_that_spins_are_named_and_the_card_is_not_blamed(real):
    run, card = real
    assert MID_RUN_CODES in run("-c", MID_RUN, card["uuid"]).stdout.splitlines()
