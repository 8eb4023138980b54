"""Promise 14: the file format, through policy files."""

import json
import os
import pickle
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
from trials import BOX, assert_same, bowl

import jaxswarm
from jaxswarm import PSO, Policy, load_policy, save_policy, static
from jaxswarm.core.policy import Storable
from jaxswarm.files import storage


class Homemade(Policy):
    weights: Any = None
    label: tuple[str, ...] = static(("a", "b"))


MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)
HOMEMADE = Homemade(4, {"transposed": MATRIX.T, "strided": MATRIX[::-1, ::2], "rate": [0.1, 2]})


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "policy.safetensors"
    save_policy(HOMEMADE, path)
    return path


def test_a_users_policy_comes_back_whole_whatever_its_strides(path):
    assert_same(load_policy(path), HOMEMADE)


def test_a_file_is_plain_safetensors_with_a_version_and_a_checksum(path):
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["jaxswarm"])
        np.testing.assert_array_equal(file.get_tensor("0"), MATRIX.T)
    assert (header["format"], header["kind"], len(header["checksum"])) == ("3", "policy", 64)


def test_any_flipped_bit_or_lost_tail_is_refused_by_name(path):
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        flipped = whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :]
        for damaged in (flipped, whole[:index]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                load_policy(path)


@pytest.mark.parametrize(
    "contents",
    [pickle.dumps(MATRIX), safetensors.numpy.save({"w": MATRIX})],
    ids=["pickle", "other"],
)
def test_another_programs_file_is_refused_and_no_checkpoint_replaces_it(path, contents):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="not a jaxswarm file"):
        jaxswarm.minimize(bowl, BOX, policy="pso", checkpoint=path, resume=True)
    assert path.read_bytes() == contents


def test_a_newer_file_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        save_policy(PSO(), path)
    with pytest.raises(ValueError, match=rf"{path.name}.*newer jaxswarm"):
        load_policy(path)


def test_a_file_of_another_kind_is_refused(path):
    with pytest.raises(ValueError, match="holds a policy, not a search checkpoint"):
        jaxswarm.minimize(bowl, BOX, checkpoint=path, resume=True)


def test_a_class_that_is_not_defined_is_named(path, monkeypatch):
    monkeypatch.delitem(Storable.classes, "Homemade")
    with pytest.raises(ValueError, match=r"Homemade.*define that class"):
        load_policy(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    with pytest.raises(TypeError, match="cannot save a function"):
        save_policy(Homemade(weights=bowl), path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        save_policy(PSO(), path)
    assert_same(load_policy(path), HOMEMADE)
    assert list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_policy(HOMEMADE, "~/policy")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert_same(load_policy("~/policy"), HOMEMADE)
    with pytest.raises(ValueError, match="exists: pass resume=True"):
        jaxswarm.minimize(bowl, BOX, checkpoint="~/policy")


def test_editing_a_loaded_policy_leaves_the_shipped_one_alone():
    layer = next(iter(load_policy("topology").params.values()))
    with pytest.raises(ValueError, match="read-only"):
        layer["bias"][:] = 0
    layer.clear()
    assert "bias" in next(iter(load_policy("topology").params.values()))
