"""`hf://` sources. Only the last test uses the network."""

import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
from huggingface_hub import errors

import treadle
from tests.support import needs
from tests.support.linear import assert_is_linear, save_external
from treadle.debug.check import relative_error
from treadle.errors import ModelError
from treadle.frontends import hub
from treadle.frontends.source import open_source


def http_error(status, kind=errors.HfHubHTTPError):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return kind(f"status {status}", response=response)


@pytest.mark.parametrize("address", ["", "org/repo", "org//file", "org/repo/../x", "o rg/repo/x"])
def test_a_bad_address(address):
    with pytest.raises(ModelError, match="Write hf://ORG/REPO/FILE"):
        open_source(f"hf://{address}")


@pytest.mark.parametrize(
    "address",
    [
        "hf://org/repo",
        "hf://org/repo@v1.0/",
        "hf://models/org/repo@a%2Fb/onnx/m@2.onnx",
        "hf://org/repo/onnx/m@2.onnx",
        "hf://datasets/org/repo@refs/convert/onnx/m.onnx",
        "hf://buckets/org/name/m.onnx",
        "https://huggingface.co/org/repo/resolve/main/a%20b.onnx?download=true",
        "https://hf.co/spaces/org/repo/blob/refs/pr/3/m.onnx",
    ],
)
def test_an_address_means_what_it_does_to_the_hub(address):
    ours, theirs = hub.parse(address), huggingface_hub.parse_hf_uri(address)
    assert (ours.type, ours.repository) == (theirs.type, theirs.id)
    assert (ours.revision, ours.path) == (theirs.revision, theirs.path_in_repo)


def test_a_missing_extra_is_installed_by_its_own_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match="pip install huggingface_hub"):
        open_source("hf://org/repo/model.onnx")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.LocalEntryNotFoundError("offline"), "the Hub cannot be reached"),
        (errors.EntryNotFoundError("404"), "org/repo has no file model.onnx"),
        (http_error(404, errors.RevisionNotFoundError), "org/repo has no revision main"),
        (http_error(401), "does not exist, or is private or gated"),
        (http_error(500), "download of model.onnx failed\n  status 500"),
    ],
)
def test_a_failed_download(monkeypatch, error, message):
    def fail(repository, path, **_):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(ModelError, match=message):
        open_source("hf://org/repo/model.onnx")


def test_external_data_are_fetched_too(monkeypatch, tmp_path):
    save_external(tmp_path / "remote/org/repo/onnx")
    (tmp_path / "local/onnx").mkdir(parents=True)

    def download(repository, path, repo_type, revision):
        assert (repo_type, revision) == ("space", "refs/pr/7")
        return shutil.copy(tmp_path / "remote" / repository / path, tmp_path / "local" / path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_is_linear("hf://spaces/org/repo@refs/pr/7/onnx/model.onnx")


def test_one_build_of_minilm_matches_onnx_runtime_at_any_size():
    path = needs.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    module = treadle.compile("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)
    random = np.random.default_rng(0)
    for batch, tokens in [(1, 1), (1, 128), (3, 37)]:
        inputs = {
            "input_ids": random.integers(0, 30522, (batch, tokens)),
            "attention_mask": (np.arange(tokens) < tokens - 9 * np.arange(batch)[:, None]) * 1,
            "token_type_ids": np.zeros((batch, tokens), np.int64),
        }
        (expected,) = session.run(None, inputs)
        assert relative_error(module.run(inputs)["last_hidden_state"], expected) <= 1e-4
