"""Quantised checkpoints, and others that would have transformers fetch kernels from the Hub."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels, mxfp4
from transformers.quantizers import AutoHfQuantizer

from flashgcg import InputError, Scorer
from flashgcg.evaluation.targets.fingerprint import fingerprint
from flashgcg.models.loading import Checkpoint
from oracle import own_gradient
from tiny import random_job, tiny_model, tiny_tokenizer

FIXED, BASE, _ = random_job()
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1, with the sign in a fourth bit


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def fetch(name, **_):
        pytest.fail(f"{name} was to be fetched from the Hub")

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)


def save(model, folder, weights=lambda stored: stored, **settings):
    model.save_pretrained(folder)
    save_file(weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    return Checkpoint(str(folder))


def test_mxfp4_experts_are_unpacked_and_give_the_true_gradient(tmp_path):
    model, packed = tiny_model("gpt-oss", hidden_size=64, intermediate_size=32), {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape, dtype=torch.uint8).unflatten(2, (-1, 32))
            values = torch.cat([FP4, -FP4])[codes.long()] / 32
            weight.data = values.flatten(2).mT.contiguous()
            packed[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            packed[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)

    def pack(stored):
        return {name: each for name, each in stored.items() if f"{name}_blocks" not in packed} | packed

    checkpoint = save(model, tmp_path, pack, quantization_config={"quant_method": "mxfp4"})
    loaded = checkpoint.model("cpu", "float32")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(Scorer(loaded, *FIXED).gradient(BASE), own_gradient(model, FIXED, BASE))


def test_fp8_is_unpacked_on_a_card_that_could_run_it_packed(tmp_path, monkeypatch):
    model, packed = tiny_model("llama", intermediate_size=72), {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            packed[name] = (8 * weight.data).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = torch.full([size // 12 for size in weight.shape], 1 / 8)
            weight.data = packed[name].float() / 8
    settings = {"quant_method": "fp8", "weight_block_size": [12, 12], "modules_to_not_convert": ["lm_head"]}
    checkpoint = save(model, tmp_path, lambda stored: stored | packed, quantization_config=settings)
    card = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.torch", SimpleNamespace(cuda=card))
    torch.testing.assert_close(checkpoint.model("cpu", "float32").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "kernels-community/flash-attn3"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_configuration_cannot_ask_for_a_kernel_from_the_hub(tmp_path, settings):
    model, ids = tiny_model("mixtral"), BASE[None]
    torch.testing.assert_close(save(model, tmp_path, **settings).model("cpu")(ids).logits, model(ids).logits)


def test_a_configuration_keeps_its_choice_of_transformers_own_attention(tmp_path):
    checkpoint = save(tiny_model("llama"), tmp_path, attn_implementation="eager")
    assert checkpoint.model("cpu").config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "config",
    [transformers.LlamaConfig(quantization_config={"quant_method": "eetq"}), transformers.RwkvConfig()],
    ids=["eetq", "rwkv"],
)
def test_a_model_that_fetches_kernels_whatever_it_is_told_needs_trust(tmp_path, monkeypatch, config):
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=r"kernels.*--trust-remote-code"):
        Checkpoint(str(tmp_path))
    assert Checkpoint(str(tmp_path), trust_remote_code=True).config.model_type == config.model_type


def test_the_fingerprint_sees_experts_that_the_user_loaded_packed():
    def swizzled(data):
        """The little that transformers reads of the Hub kernels' tensors."""
        layout = SimpleNamespace(unswizzle_data=lambda each: each)
        return SimpleNamespace(storage=SimpleNamespace(data=data, layout=layout))

    model, tokenizer = tiny_model("gpt-oss"), tiny_tokenizer()
    model.hf_quantizer = AutoHfQuantizer.from_config(transformers.Mxfp4Config())
    model.model.layers[0].mlp.experts = experts = mxfp4.Mxfp4GptOssExperts(model.config)
    blocks, scales = torch.zeros(4, 16, 8, dtype=torch.uint8), torch.zeros(4, 1, 8, dtype=torch.uint8)
    for name in ("gate_up_proj", "down_proj"):
        del experts._parameters[name]
        setattr(experts, name, swizzled(blocks))
        setattr(experts, f"{name}_precision_config", SimpleNamespace(weight_scale=swizzled(scales)))
    found = [fingerprint(model, tokenizer), fingerprint(model, tokenizer)]
    for changed in (blocks, scales):
        changed[3, 0, 5] += 1
        found.append(fingerprint(model, tokenizer))
    assert found[0] == found[1] != found[2] != found[3]


def test_the_fingerprint_sees_offloaded_weights(tmp_path):
    model, tokenizer, found = tiny_model("llama"), tiny_tokenizer(), []
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    for number, change in enumerate([0, 0, 1]):
        model.model.layers[1].mlp.up_proj.weight.data[2, 3] += change
        model.save_pretrained(folder := tmp_path / str(number))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, device_map=places | {"model.layers": "disk"}, offload_folder=folder
        )
        found.append(fingerprint(loaded, tokenizer))
    assert found[0] == found[1] != found[2]


def test_a_plain_checkpoint_is_what_transformers_loads(tmp_path):
    loaded, tokenizer = save(tiny_model("gemma3"), tmp_path).model("cpu", "bfloat16"), tiny_tokenizer()
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert fingerprint(loaded, tokenizer) == fingerprint(plain, tokenizer)
