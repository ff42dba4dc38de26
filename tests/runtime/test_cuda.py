"""Machines whose GPU cannot be used, or whose kernels cannot be built."""

import os
import sysconfig
from unittest import mock

import pytest
import torch

from stretto.errors import StrettoError
from stretto.runtime import cuda
from stretto.runtime.launch import choose_device
from stretto.runtime.toolchain import missing_tool

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."
)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE_FILES", tmp_path)
    unset = ["CUDA_VISIBLE_DEVICES", "NCCL_GRAPH_REGISTER", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]
    kept = {key: value for key, value in os.environ.items() if key not in [*unset, "CC", "CXX"]}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield


@pytest.mark.parametrize(
    ("built", "counted", "cause"),
    [(True, 8, "too old .found version 12040"), (True, 0, "too old"), (False, 0, "built without CUDA")],
)
def test_a_gpu_that_cuda_cannot_start_is_never_taken_for_none(tmp_path, monkeypatch, built, counted, cause):
    if not counted:
        (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    init = mock.Mock(side_effect=RuntimeError(OLD_DRIVER))
    with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: counted, init=init):
        for name in ("auto", "cuda"):
            with pytest.raises(StrettoError, match=f"{cause}.*set device=cpu"):
                choose_device(name)
        assert choose_device("cpu").type == "cpu"
        for hidden in ("", "-1", "NoDevFiles"):
            os.environ["CUDA_VISIBLE_DEVICES"] = hidden
            assert choose_device("auto").type == "cpu"


def start(first_kernel=None):
    with (
        mock.patch.multiple(
            torch.cuda,
            set_device=id,
            get_device_name=lambda _: "Tesla V100",
            get_device_capability=lambda _: (7, 0),
            get_arch_list=lambda: ["sm_75", "sm_80"],
        ),
        mock.patch.object(torch, "ones", side_effect=first_kernel),
    ):
        cuda.start_gpu(0)


def test_a_card_that_the_wheel_has_no_kernels_for_is_named():
    with pytest.raises(StrettoError, match=r"no kernels for the Tesla V100 .* only for sm_75, sm_80"):
        start(RuntimeError("CUDA error: no kernel image is available for execution on the device"))
    with pytest.raises(RuntimeError, match="out of memory"):
        start(RuntimeError("CUDA error: out of memory"))


@pytest.mark.parametrize(
    ("environment", "registers"),
    [
        ({}, None),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, None),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64, expandable_segments: True"}, "0"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "0"),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True", "NCCL_GRAPH_REGISTER": "1"}, "1"),
    ],
)
def test_nccl_registers_no_expandable_segments(environment, registers):
    os.environ.update(environment)
    start()
    assert os.environ.get("NCCL_GRAPH_REGISTER") == registers


def test_each_missing_tool_is_named_until_it_is_there(tmp_path, monkeypatch):
    def add(name):
        (tmp_path / name).touch(0o755)

    look = missing_tool.__wrapped__
    os.environ["PATH"] = str(tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with mock.patch("importlib.util.find_spec", return_value=None):
        assert "Triton" in look("cuda")
    assert "a C compiler" in look("cuda") and "a C++ compiler" in look("cpu")
    add("clang"), add("g++")
    assert "Python.h" in look("cuda") and "Python.h" in look("cpu")
    add("Python.h")
    assert look("cuda") is look("cpu") is None
    os.environ["CC"] = "gone"  # Triton would try no other
    assert "a C compiler" in look("cuda")
