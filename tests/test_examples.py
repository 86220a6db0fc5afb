import os
import re
import subprocess

import pytest
from testbed import ROOT

pytestmark = pytest.mark.ray


def figures(name, output):
    return [float(each) for each in re.findall(rf"^{name}: ([\d.]+)", output, re.MULTILINE)]


def test_the_quick_start_trains_on_a_card_and_names_it(sim, python):
    sim.machine(1)
    output = python(ROOT / "examples/quickstart.py").stdout
    assert figures("Accuracy", output)[0] > 90
    assert "Trained on: GPU 0 (Tesla T4)" in output
    assert sim.cards("compute") == {0}


def test_the_quick_start_says_why_it_takes_the_cpu_on_a_machine_with_no_driver(sim, python):
    sim.machine(0, driver="not_loaded")
    done = python(ROOT / "examples/quickstart.py")
    assert "RayGpuWarning: [no-driver]" in done.stderr
    assert "Trained on: the CPU" in done.stdout
    assert figures("Accuracy", done.stdout)[0] > 90


def test_the_slurm_job_trains_on_the_cards_that_it_was_granted(sim):
    slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_GPUS": "1,3", "SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "1,3"}
    env = {**os.environ, **slurm}
    done = subprocess.run(
        ["sh", "examples/slurm.sbatch"], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True
    )
    assert "Slurm job 77, with GPUs" in done.stdout
    assert figures("Accuracy", done.stdout)[0] > 90
    assert sim.cards() == {1, 3}


# These come last, as the cluster that they share would run beside the others' own.
def test_the_sweep_packs_its_trials_on_the_named_card(sim, cluster, python):
    assert figures("Accuracy", python(ROOT / "examples/tune_digits.py", 2).stdout)[0] > 90
    assert sim.cards() == {2}


def test_ppos_return_rises(sim, cluster, python):
    returns = figures("Return", python(ROOT / "examples/rllib_ppo.py", 3).stdout)
    assert returns[-1] > 1.5 * returns[0]
    assert sim.cards() == {3}


def test_every_policy_of_the_custom_algorithm_is_on_the_card(sim, cluster, python):
    output = python(ROOT / "examples/rllib_policies_tune.py", 1).stdout
    assert output.count("Policies on: {'cautious': 'cuda:0', 'bold': 'cuda:0'}") == 2
    assert sim.cards() == {1}


def test_data_train_and_tasks_of_one_unchanged_script_keep_to_the_named_cards(sim, cluster, python):
    done = python("-m", "raygpu", "run", "--device-ids", "2,3", ROOT / "examples/plain_pipeline.py")
    assert figures("Accuracy", done.stdout)[0] > 90
    assert sim.cards() == {2, 3}
    assert len({each["pid"] for each in sim.events("compute")}) == 6
    assert "RayGpuWarning" not in done.stderr and "not guarded" not in done.stdout + done.stderr
    folder = re.search(r"their report is in (\S+)", done.stderr)[1]
    table = python("-m", "raygpu", "report", folder).stdout
    assert "4 tasks and 1 actor ran on GPU 2, 3" in table and "MapBatches(Embed)" in table
