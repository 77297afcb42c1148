"""Files of `torch.save` are read without torch, and give the values that `torch.load` gives."""

import io
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from stable_baselines3 import PPO
from stored_exports import ARCHIVE_PATH

import whyrl
from whyrl.policies.loaders.checkpoint import read_checkpoint
from whyrl.policies.loaders.torch_files import read_tensors

BOTH_FORMATS = pytest.mark.parametrize("is_zip", [True, False])
MATRIX = torch.linspace(-3, 3, 24).reshape(4, 6)


def assert_same_tensors(arrays, tensors):
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        expected = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        np.testing.assert_array_equal(arrays[name], expected.detach().numpy(), name, strict=True)


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [2, 5])
def test_every_dtype_and_layout_matches_torch_load(tmp_path, is_zip, protocol):
    dtypes = ["float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
    tensors = {name: MATRIX.abs().to(getattr(torch, name)) for name in [*dtypes, "uint16", "complex64"]}
    tensors |= {
        "transposed": MATRIX.T,
        "slice": MATRIX[1::2, 2:5],
        "expanded": MATRIX[:1].expand(3, 6),
        "scalar": torch.tensor(0.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(MATRIX),
        "with_attribute": MATRIX.clone(),
        "array": MATRIX.double().numpy(),
    }
    tensors["with_attribute"].unit = "metres"
    path = tmp_path / "model.pt"
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    expected = {name: torch.as_tensor(value) for name, value in tensors.items()}
    assert_same_tensors(read_checkpoint(path).tensors, expected)


def test_bfloat16_safetensors(tmp_path):
    tensors = {"bias": MATRIX[0].clone(), "weight": MATRIX.bfloat16()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert_same_tensors(read_checkpoint(tmp_path / "model.safetensors").tensors, tensors)


def test_public_archives_match_torch_load(samples):
    compared_count = 0
    for path in sorted((samples / "agents/zoo").rglob("*.zip")):
        content = zipfile.Path(path, "policy.pth").read_bytes()
        if content.startswith(b"PK"):  # torch reads its legacy format only by running the pickle
            expected = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            assert_same_tensors(read_tensors(path, io.BytesIO(content)), expected)
            compared_count += 1
    assert compared_count > 1


@pytest.mark.parametrize(
    ("create_value", "message"),
    [
        (MATRIX.to_sparse, "_rebuild_sparse_tensor"),
        (lambda: MATRIX.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (lambda: torch.complex(MATRIX, MATRIX).conj().imag, "does not read"),  # negated only by a flag
        (lambda: torch.zeros(1).expand(2**15, 2**15), "limit is 1 GiB"),
        (lambda: defaultdict(list, mean=MATRIX), "contain code"),
    ],
)
def test_a_value_that_cannot_be_read_is_not_ignored(tmp_path, create_value, message):
    torch.save({"weight": MATRIX, "other": create_value()}, tmp_path / "model.pt")
    with pytest.raises(whyrl.InputError, match=message):
        read_checkpoint(tmp_path / "model.pt")


@BOTH_FORMATS
def test_a_truncated_file_and_a_pickled_module_are_refused(tmp_path, is_zip):
    path = tmp_path / "model.pt"
    torch.save({"weight": MATRIX}, path, _use_new_zipfile_serialization=is_zip)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(whyrl.InputError, match="truncated"):
        read_checkpoint(path)
    torch.save(torch.nn.Linear(2, 2), path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(whyrl.InputError, match="contain code"):
        read_checkpoint(path)


def test_agent_files_run_without_the_optional_libraries(tmp_path):
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "model.zip")
    layer = torch.nn.Linear(4, 2)
    torch.save(layer.state_dict(), tmp_path / "weights.pt")
    safetensors.torch.save_file(layer.bfloat16().state_dict(), tmp_path / "weights.safetensors")
    np.save(tmp_path / "table.npy", np.eye(16, 4))
    (tmp_path / "policy.onnx").write_bytes(b"\x08\x09")
    code = f"""
import sys, tarfile
sys.modules.update(dict.fromkeys(["torch", "stable_baselines3", "h5py", "onnx", "onnxruntime"]))
import gymnasium as gym, numpy as np, whyrl

def run_agent(source, env="CartPole-v1", **options):
    assert whyrl.record(source, env, 0, max_steps=3, workers=1, **options)[0].length == 3

run_agent(lambda observation: 0)
run_agent("model.zip")
run_agent("weights.pt", activation="relu")
run_agent("weights.safetensors", activation="relu")
run_agent({str(Path(__file__).parent / "stored/network-1.safetensors")!r})
assert whyrl.load_agent("table.npy", "FrozenLake-v1").act(2)[0] == 2

with tarfile.open({str(ARCHIVE_PATH)!r}) as archive:
    names = [name for name in archive.getnames() if "own_forward_is_evaluated-BufferedLSTM" in name]
    archive.extractall(members=names, filter="data")
assert {{name.rpartition(".")[2] for name in names}} == {{"pt", "pt2"}}
for name in names:
    agent = whyrl.load_agent(name).bind_spaces(gym.spaces.Box(-1, 1, (6,)), gym.spaces.Discrete(3))
    assert agent.act(np.ones(6, np.float32))[0] in range(3)

try:
    whyrl.load_agent("policy.onnx")
except whyrl.InputError as error:
    print(error)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "[onnx]" in process.stdout
