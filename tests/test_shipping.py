"""raygpu's code in a process that has none of it, or another version."""

import os
import pickle
import shutil

import pytest
from testbed import ROOT

import raygpu
from raygpu._devices.sizes import rough_size
from raygpu._ray.shipping import shipped

LOAD = """
import os, pickle, sys
del os.memfd_create  # as in some conda builds
sys.path.insert(0, "site")
print(pickle.load(open("parcel", "rb"))(0), sys.modules["raygpu"].__file__)
"""


@pytest.mark.parametrize("change", [None, "edited", "missing"])
def test_an_installed_copy_is_used_only_if_every_file_is_the_same(python, tmp_path, change):
    shutil.copytree(ROOT / "raygpu", tmp_path / "site" / "raygpu")
    sizes = tmp_path / "site" / "raygpu" / "_devices" / "sizes.py"
    if change == "edited":
        sizes.write_text(sizes.read_text() + "rough_size = str\n")
    elif change == "missing":
        sizes.unlink()
    (tmp_path / "parcel").write_bytes(pickle.dumps(shipped(rough_size)))
    answer, _, home = python("-c", LOAD).stdout.strip().rpartition(" ")
    assert (answer, os.path.isfile(home)) == ("0 MiB", change is None)


def test_get_device_is_found_where_the_first_release_pickled_it():
    assert pickle.loads(b"craygpu._check.worker\nget_device\n.") is raygpu.get_device
