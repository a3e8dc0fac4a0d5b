"""Data and checkpoints at a URL."""

import json
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import fsspec
import pytest

from lit_ft import Checkpoints, UsageError
from lit_ft.common.remote import local_path
from tests import hub, tiny
from tests.data.helpers import load, marked
from tests.training.helpers import fit


@pytest.fixture
def bucket():
    """Return the URL of a folder in fsspec's memory, with a file for each of two splits."""
    url = f"memory://{uuid.uuid4().hex}/set"
    for split in ("train", "test"):
        put(f"{url}/{split}.jsonl", split)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def put(url, text):
    fsspec.filesystem("memory").pipe(url, json.dumps({"text": text}).encode())


@pytest.mark.parametrize(
    ("path", "name"), [("", "set"), ("/", "set"), ("/train.jsonl", "train"), ("/*.jsonl", "train")]
)
def test_a_file_a_folder_and_a_glob_are_read_from_a_url(bucket, path, name):
    assert marked(bucket + path) == ["<s>⟦train</s>⟧"]
    assert load(bucket + path, cache_dir="cache").sets["train"][0].name == name
    assert list(Path("cache/downloads").glob("*/**/train.jsonl"))


def test_a_remote_file_that_changes_is_read_anew(bucket):
    assert marked(bucket) == ["<s>⟦train</s>⟧"]
    put(f"{bucket}/train.jsonl", "grain")
    assert marked(bucket) == ["<s>⟦grain</s>⟧"]


def test_an_object_that_only_marks_a_folder_is_not_copied(bucket):
    folder = fsspec.url_to_fs(bucket)[1]
    memory = fsspec.filesystem("memory")
    marker = {f"{folder}/": {"name": f"{folder}/", "type": "file", "size": 0}}  # as s3fs lists it
    with mock.patch.object(type(memory), "find", return_value=marker | memory.find(folder, detail=True)):
        assert marked(bucket) == ["<s>⟦train</s>⟧"]


def test_a_url_that_gives_nothing_is_named_with_the_cause(bucket):
    for url in (f"{bucket}/none.jsonl", f"{bucket}/*.csv", Path("none").absolute().as_uri()):
        with pytest.raises(UsageError, match=r"data.train: .* does not exist"):
            load(url)
    with pytest.raises(UsageError, match=r"data.train: nonsense://a.jsonl can't be copied: Protocol not known"):
        load("nonsense://a.jsonl")


def test_a_file_url_is_read_in_place():
    path = Path(tiny.write_jsonl("my rows.jsonl", [{"text": "a"}])).absolute()
    assert local_path(path.as_uri(), "data.train") == path


def test_a_served_file_is_fetched_once_and_its_query_is_in_no_error(capsys):
    tiny.write_jsonl("rows.jsonl", [{"text": "served"}])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert marked(f"{url}/rows.jsonl?key=1") == marked(f"{url}/rows.jsonl?key=1") == ["<s>⟦served</s>⟧"]
            with pytest.raises(UsageError, match=r"none.jsonl does not exist"):
                load(f"{url}/none.jsonl?key=1")
        finally:
            server.shutdown()
    assert capsys.readouterr().err.count("GET /rows.jsonl") == 1


@pytest.mark.slow
def test_a_json_file_on_the_hub_is_read_alike_by_its_url_and_by_its_name(llama):
    rows = [{"prompt": "2024-05-01", "completion": 4}, {"prompt": "2024-05-02", "completion": 0.5}]
    path = tiny.write_jsonl("train.jsonl", rows)
    sets = "{a: train.jsonl, b: 'hf://datasets/me/rows/train.jsonl', c: 'hf://datasets/me/rows', d: me/rows}"
    with hub.serving({"train.jsonl": Path(path).read_bytes()}) as server:
        done = hub.run_against(server, "preview", "--model.pretrained", llama, f"--data.train={sets}", "--json")
    tokens = [json.loads(line)["input_ids"] for line in done.stdout.splitlines()]
    assert len(tokens) == 8 and tokens == tokens[:2] * 4, done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_checkpoint_at_a_url_is_resumed_and_exported(llama, bucket, cli):
    unbroken = fit(llama, "run", [Checkpoints(keep=9)])
    fsspec.filesystem("memory").put("run/checkpoints/step-00000004.ckpt", f"{bucket}/four.ckpt")
    resumed = fit(llama, "resumed", ckpt_path=f"{bucket}/four.ckpt")
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) == 0
    assert Path(resumed.trainer.ckpt_path).name == "four.ckpt"

    cli("export", "run/checkpoints/step-00000004.ckpt", "local")
    status, _, messages = cli("export", f"{bucket}/four.ckpt", "remote")
    assert status == 0, messages
    remote, local = (Path(folder, "adapter_model.safetensors").read_bytes() for folder in ("remote", "local"))
    assert remote == local
