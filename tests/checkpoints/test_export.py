"""An export opens wherever its source did."""

import json
import os

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.checkpoints import export
from rlhf.models import Source
from rlhf.models.mapping import Mapping


@pytest.fixture
def source(tmp_path):
    """A model as transformers 4 saved it, with files beside it that describe its old weights."""
    folder = tmp_path / "source"
    tiny.save(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 100000, "torch_dtype": "float32", "transformers_version": "4.42.3"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    settings |= {"additional_special_tokens": ["<|start|>"], "chat_template": tiny.CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    for name in ("README.md", "trainer_state.json", "pytorch_model.bin.index.json"):
        (folder / name).write_text("{}")
    return folder


def exported(source, dtype=torch.float32, template=None):
    out, source = source.with_name("out"), Source("model.path", str(source))
    mapping = Mapping(source, source.load("fp32"), dtype)
    tensors = ((n, t.to(mapping.tensors[n].dtype)) for n, t in mapping.read(mapping.tensors))
    export.write(out, source, mapping, tensors, template)
    return out


def test_config_and_tokenizer_are_the_sources_own_bytes(source):
    out = exported(source, template=tiny.CHAT_TEMPLATE)
    names = {path.name for path in out.iterdir()} - {"model.safetensors"}
    kept = "config generation_config tokenizer tokenizer_config special_tokens_map"
    assert names == {f"{name}.json" for name in kept.split()}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in names)


def test_only_the_type_and_a_replaced_template_change(source):
    out = exported(source, torch.bfloat16, "é {{ messages }}")
    before, after = (json.loads((f / "config.json").read_text()) for f in (source, out))
    assert after == before | {"torch_dtype": "bfloat16"}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(out).chat_template == "é {{ messages }}"
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"][0] == "é"


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(source, monkeypatch, umask):
    monkeypatch.setattr(export, "FILE_BYTES", 400_000)
    (source / "config.json").chmod(0o400)
    before = os.umask(umask)
    try:
        files = list(exported(source).iterdir())
    finally:
        os.umask(before)
    assert sum(file.suffix == ".safetensors" for file in files) > 1
    assert {file.stat().st_mode & 0o777 for file in files} == {0o666 & ~umask}
