"""LoRA on a pretrained base, which may be quantized or partly new."""

import json
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import fedscaffold.torch
import fedscaffold.transformers
from fedscaffold import InvalidRequest
from fedscaffold._contract.wire import ChunkReader
from fedscaffold._tooling import manifest_of
from tests.sdk.trainers.sites import arguments

pytestmark = pytest.mark.slow

TEXTS = [{"input_ids": [i % 7, i % 5, i % 3], "labels": i % 2} for i in range(12)]
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QUANTIZED = {
    "8 bits": {"load_in_8bit": True},
    "4 bits": FOUR_BITS,
    "4 bits, nested": FOUR_BITS | {"bnb_4bit_use_double_quant": True},
}


def save_base(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=7, num_attention_heads=2, **sizes)
    model = transformers.BertModel(config, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    model.save_pretrained(folder := f"base-{seed}")
    return folder


def base(folder, quantized=None, seed=0, device="cpu"):
    torch.manual_seed(seed)
    options = {}
    if quantized:
        skipped = {"llm_int8_skip_modules": ["classifier", "bert.pooler"]}
        config = transformers.BitsAndBytesConfig(**quantized, **skipped)
        options = {"quantization_config": config, "device_map": device}
    return transformers.BertForSequenceClassification.from_pretrained(folder, **options)


def adapted(folder, quantized=None, alpha=8, device="cpu"):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=alpha)
    return peft.get_peft_model(base(folder, quantized, device=device), config)


def trainer_of(model, steps=2, **given):
    args = arguments(max_steps=steps, learning_rate=0.01, per_device_train_batch_size=4, **given)
    return transformers.Trainer(model, args, train_dataset=TEXTS, eval_dataset=TEXTS)


def outputs(model):
    return model.eval()(torch.tensor([[1, 2, 3]], device=model.device)).logits


@pytest.fixture
def join(federate):
    def run(trainer, created_from, rounds=2):
        sites = federate(created_from, manual=False, rounds=rounds, min_clients=1)
        fedscaffold.transformers.train(sites["a"], trainer)
        return sites.job

    return run


@pytest.mark.parametrize(
    ("kind", "bf16"), [("8 bits", False), ("4 bits", True), ("4 bits, nested", False)]
)
def test_a_quantized_base_trains_as_it_would_alone(join, cli, kind, bf16):
    folder = save_base()
    (alone := trainer_of(adapted(folder, QUANTIZED[kind]), 4, bf16=bf16)).train()
    created = adapted(folder, QUANTIZED[kind])
    job = join(trainer_of(adapted(folder, QUANTIZED[kind]), bf16=bf16), created)
    trained = {name: p for name, p in alone.model.named_parameters() if p.requires_grad}
    assert {spec.name for spec in manifest_of(job).uploaded} == trained.keys()
    weights = {name: torch.from_numpy(job.weights()[name]) for name in trained}
    torch.testing.assert_close(weights, trained)
    alone.model.save_pretrained("adapter")
    by_peft = load_file("adapter/adapter_model.safetensors")
    cli("job", "export", job.name, "adapter")
    assert load_file("adapter/adapter_model.safetensors").keys() == by_peft.keys()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_site_with_another_quantized_base_gets_the_jobs(federate, kind):
    ours, theirs = (adapted(save_base(seed), QUANTIZED[kind]) for seed in (0, 1))
    weights = federate(theirs).job.weights()
    fedscaffold.torch.load(ours, weights)
    outputs(ours)
    fedscaffold.torch.load(ours, weights)
    torch.testing.assert_close(outputs(ours), outputs(theirs))


def test_a_4_bit_model_that_was_repacked_for_inference_is_refused(federate):
    model = adapted(save_base(), FOUR_BITS)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = True
    with torch.no_grad(), suppress(AttributeError, RuntimeError):  # this CPU may lack the kernel
        outputs(model)
    with pytest.raises(InvalidRequest, match="load it anew"):
        federate(model)


def test_a_site_whose_adapter_has_another_scaling_is_refused(join):
    folder = save_base()
    trainer = trainer_of(adapted(folder, alpha=32))
    with pytest.raises(InvalidRequest, match=r"scaling\.default' is '16', not '4'"):
        join(trainer, adapted(folder, alpha=8))
    assert trainer.state.global_step == 0


def test_so_is_an_export_beside_another_scaling(federate, cli):
    job = federate(model := adapted(save_base())).job
    model.save_pretrained("adapter")
    config = Path("adapter/adapter_config.json")
    saved = json.loads(config.read_text())
    config.write_text(json.dumps(saved | {"alpha_pattern": {"query_proj": 32}}))
    assert "alpha_pattern' is 'query_proj=32'" in cli.error("job", "export", job.name, "adapter")
    config.write_text(json.dumps(saved | {"lora_alpha": 32}))
    assert "lora_alpha' is '32', not '8'" in cli.error("job", "export", job.name, "adapter")


@pytest.mark.parametrize("quantized", [None, FOUR_BITS])
def test_an_export_has_the_frozen_part_that_the_bases_files_lack(join, cli, quantized):
    folder = save_base(add_pooling_layer=False)
    (created := adapted(folder, quantized)).save_pretrained("adapter")
    job = join(trainer := trainer_of(adapted(folder, quantized)), created, 1)
    cli("job", "export", job.name, "adapter")
    reloaded = peft.PeftModel.from_pretrained(base(folder, quantized, seed=1), "adapter")
    torch.testing.assert_close(outputs(reloaded), outputs(trainer.model), rtol=0, atol=1e-4)
    assert not any("embeddings" in name for name in load_file("adapter/adapter_model.safetensors"))


def test_a_site_that_has_the_base_downloads_none_of_it(join, monkeypatch):
    read, names = ChunkReader.read, set()

    def noting(reader, specs):
        names.update(spec.name for spec in specs)
        return read(reader, specs)

    monkeypatch.setattr(ChunkReader, "read", noting)
    folder = save_base()
    job = join(trainer_of(adapted(folder)), adapted(folder))
    assert names == {spec.name for spec in manifest_of(job).uploaded}


def test_a_full_eval_setting_leaves_no_model_off_its_device(join, monkeypatch):
    """With it, `Trainer` puts off moving the model until it trains."""
    folder, moves = save_base(), []
    monkeypatch.setattr(transformers.Trainer, "_move_model_to_device", lambda *a: moves.append(a))
    trainer = trainer_of(adapted(folder), bf16_full_eval=True)
    assert moves == []
    join(trainer, adapted(folder), 1)
    assert moves == [(trainer, trainer.model, trainer.args.device)]
