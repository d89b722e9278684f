"""Files that Hugging Face's libraries and Lightning write, and exports that they load."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fedscaffold._tooling import manifest_of

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tiny(kind):
    """A model with the same weights each time, and an input for it."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    words, image = torch.arange(6).view(2, 3), torch.randn(2, 3, 8, 8)
    match kind:
        case "bert":
            return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=9, **SIZES)), words
        case "gpt2":  # its head is tied, and saved under one name
            config = hf.GPT2Config(vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=2)
            return hf.GPT2LMHeadModel(config), words
        case "vit":  # its files have other names than its modules
            config = hf.ViTConfig(image_size=8, patch_size=4, **SIZES)
            return hf.ViTForImageClassification(config), image
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    return hf.ResNetForImageClassification(config), image


def train_a_round(sites, model, inputs):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    with sites.torch_round(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (model.train()(inputs).logits - 1).square().mean().backward()
            optimizer.step()


def assert_same_predictions(model, trained, inputs):
    import torch

    torch.testing.assert_close(model.eval()(inputs).logits, trained.eval()(inputs).logits)


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit", "resnet"])
def test_a_folder_gives_the_job_that_its_model_gives(
    cli, coordinator, federate, job_name, kind, shard_size
):
    model, _ = tiny(kind)
    model.save_pretrained("saved", max_shard_size=shard_size)
    cli("job", "create", job_name, "saved")
    job, expected = coordinator.job(job_name), federate(model).job
    assert manifest_of(job) == manifest_of(expected)
    np.testing.assert_equal(job.weights(), expected.weights())


def test_a_folder_that_lacks_a_tensor_is_refused(cli, job_name):
    model, _ = tiny("bert")
    state = {name: t for name, t in model.state_dict().items() if name != "classifier.bias"}
    model.save_pretrained("saved", state_dict=state)
    assert "lacks 'classifier.bias'" in cli.error("job", "create", job_name, "saved")


@pytest.mark.parametrize("kind", ["bert", "gpt2", "vit", "resnet"])
def test_from_pretrained_loads_an_export(cli, federate, kind):
    model, inputs = tiny(kind)
    model.config.save_pretrained("tuned")
    sites = federate(model)
    train_a_round(sites, model, inputs)
    cli("job", "export", sites.job.name, "tuned")
    assert_same_predictions(type(model).from_pretrained("tuned"), model, inputs)


QUERY = {"target_modules": ["query"], "task_type": "SEQ_CLS"}
ADAPTERS = [
    ("bert", "LoraConfig", QUERY),
    ("bert", "LoraConfig", QUERY | {"use_dora": True, "bias": "all"}),
    ("bert", "LoraConfig", QUERY | {"trainable_token_indices": [1, 2]}),
    ("bert", "LoraConfig", {"target_modules": ["word_embeddings"], "lora_alpha": 3}),
    ("bert", "IA3Config", QUERY | {"feedforward_modules": []}),
    ("bert", "LoHaConfig", QUERY),
    ("bert", "LoKrConfig", QUERY),
    ("gpt2", "LoraConfig", {"task_type": "CAUSAL_LM", "fan_in_fan_out": True}),
    (
        "resnet",
        "LoraConfig",
        {"target_modules": ["convolution"], "modules_to_save": ["classifier"]},
    ),
]


def adapted(kind="bert", config="LoraConfig", options=QUERY, name="default"):
    import peft

    base, inputs = tiny(kind)
    model = peft.get_peft_model(base, getattr(peft, config)(**options), adapter_name=name)
    model.peft_config[name].save_pretrained("adapter")
    return model, inputs


@pytest.mark.parametrize(("kind", "config", "options"), ADAPTERS)
def test_peft_loads_an_exported_adapter(cli, federate, recwarn, kind, config, options):
    from peft import PeftModel

    model, inputs = adapted(kind, config, options, name="query")
    sites = federate(model)
    train_a_round(sites, model, inputs)
    cli("job", "export", sites.job.name, "adapter")
    recwarn.clear()
    assert_same_predictions(PeftModel.from_pretrained(tiny(kind)[0], "adapter"), model, inputs)
    assert not [str(warning.message) for warning in recwarn if "keys" in str(warning.message)]


@pytest.mark.parametrize("inside_another_module", [False, True])
def test_an_adapter_has_the_tensors_that_peft_would_save(cli, federate, inside_another_module):
    import torch
    from safetensors.numpy import load_file

    model, _ = adapted()
    model.save_pretrained("by-peft")
    job = federate(torch.nn.ModuleDict({"net": model}) if inside_another_module else model).job
    cli("job", "export", job.name, "adapter")
    ours, theirs = (
        load_file(f"{each}/adapter_model.safetensors") for each in ("adapter", "by-peft")
    )
    np.testing.assert_equal(ours, theirs)


def test_an_adapter_keeps_the_embeddings_that_peft_saved_with_it(cli, federate):
    from safetensors.numpy import load_file

    model, _ = adapted()
    model.save_pretrained("adapter", save_embedding_layers=True)
    by_peft = load_file("adapter/adapter_model.safetensors")
    cli("job", "export", federate(model).job.name, "adapter")
    assert any("word_embeddings" in name for name in by_peft)
    np.testing.assert_equal(load_file("adapter/adapter_model.safetensors"), by_peft)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("PromptTuningConfig", {"task_type": "SEQ_CLS", "num_virtual_tokens": 2}),
        ("AdaLoraConfig", QUERY | {"total_step": 9}),
        ("VeraConfig", QUERY),
    ],
)
def test_an_adapter_with_rules_of_its_own_is_refused_with_the_remedy(
    cli, federate, config, options
):
    job = federate(adapted("bert", config, options)[0]).job
    assert "call its save_pretrained" in cli.error("job", "export", job.name, "adapter")


def test_a_peft_job_is_not_passed_off_as_a_plain_model(cli, federate, job_name):
    model, _ = adapted()
    job = federate(model).job
    model.config.save_pretrained("plain")
    assert "adapter_config.json" in cli.error("job", "export", job.name, "plain")
    assert "warning: from_" in cli.run("job", "export", job.name, "plain/model.safetensors").err
    shutil.copy("plain/model.safetensors", "adapter")
    assert "needs its base" in cli.error("job", "create", job_name, "adapter")


def test_lightning_loads_an_export_of_its_own_checkpoint(cli, job_name):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, out=Path("runs"), rate=np.float64(0.1)):  # noqa: B008
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    trainer = lightning.Trainer(max_steps=1, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(1, 2)))
    trainer.save_checkpoint("last.ckpt")
    cli("job", "create", job_name, "last.ckpt")
    cli("job", "export", job_name, "out.ckpt")
    loaded = Module.load_from_checkpoint("out.ckpt")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
