"""Hugging Face's files: `save_pretrained` folders, models in shards, and peft adapters."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec

from fedscaffold._contract.checks import listed, needs_extra, quoted
from fedscaffold._contract.manifest import Kinds, Manifest, setting_differences, summarised
from fedscaffold._contract.module_names import NEW_IN_BASE, setting_text
from fedscaffold.errors import InvalidRequest
from fedscaffold_service.cli.job.model_files.model import Model, ModelFile

ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG = "config.json"
# In the order in which from_pretrained looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-0*(?P<count>\d+)(?P<suffix>\.\w+)")
_ROOT = "base_model.model."
# In a model, the adapter's name follows each of these. Other methods save by rules of their own.
_HOLDERS = (
    r"lora_(?:embedding_)?[AB]|lora_magnitude_vector|ia3_l|hada_\w+|lokr_\w+|trainable_tokens_delta"
)
_ADAPTER = re.compile(rf"\.({_HOLDERS}|modules_to_save)\.([^.]+)")
_REMEDY = "put job.weights() in the model with fedscaffold.torch.load, and call its save_pretrained"


def file_to_read(folder: Path) -> Path:
    if (folder / ADAPTER_CONFIG).exists():
        raise InvalidRequest(
            f"{folder} holds an adapter, and a job needs its base too; "
            "give the peft model to fedscaffold.torch.create_job"
        )
    for name in WEIGHTS:
        if (folder / name).exists():
            return folder / name
    raise InvalidRequest(f"{folder} is a folder without any of {listed(WEIGHTS)}")


def file_to_write(folder: Path) -> Path:
    if (folder / ADAPTER_CONFIG).exists():
        return folder / _ADAPTER_WEIGHTS
    if not (folder / _CONFIG).exists():
        raise InvalidRequest(
            f"{folder} is a folder without {_CONFIG} or {ADAPTER_CONFIG}; "
            "write the model's or the adapter's config there with its save_pretrained"
        )
    if shards := [name for name in WEIGHTS if name.endswith(".json") and (folder / name).exists()]:
        raise InvalidRequest(
            f"{folder} holds a model in shards, which some tools would load instead; "
            f"remove {shards[0]} and its shards, or export to a folder with only the config"
        )
    return folder / WEIGHTS[0]


def as_loaded(saved: Model, folder: Path) -> Model:
    """The model as a site has it: `from_pretrained` renames, fuses and ties what the files hold."""
    config = _config(folder / _CONFIG)
    if saved.kinds or not config.get("architectures") or "quantization_config" in config:
        return saved
    with needs_extra("transformers"):
        import transformers
    from fedscaffold.torch._tooling import describe, to_tensor

    architecture = getattr(transformers, str(config["architectures"][0]), None)
    if not (
        isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)
    ):
        return saved  # its code came with the folder, and is not ours to run
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    loader: Any = architecture
    try:
        module, report = loader.from_pretrained(
            None,
            config=loader.config_class.from_dict(config),
            state_dict={name: to_tensor(array) for name, array in saved.tensors.items()},
            attn_implementation="eager",  # the config may name a kernel to download
            output_loading_info=True,
        )
    except (ValueError, RuntimeError, TypeError, ImportError) as error:
        raise InvalidRequest(f"transformers cannot load {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequest(f"{folder} lacks {listed(missing)}, which {loader.__name__} needs")
    found = describe(module)
    kinds = Kinds(**found.as_arguments())
    return Model(found.weights, found.tied, kinds, sorted(report["unexpected_keys"]))


def _config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"{path} is not a JSON object: {error}") from None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def index_of(path: Path) -> Path | None:
    """The index of the model that this file is, or is a shard of."""
    if path.name.lower().endswith(".index.json"):
        return path
    if not (shard := _SHARD.fullmatch(path.name)) or shard["count"] == "1":
        return None
    index = path.with_name(f"{shard['stem']}{shard['suffix']}.index.json")
    if not index.exists() or path.name not in _shard_of_tensor(index).values():
        raise InvalidRequest(
            f"{path} is one shard of {shard['count']}; put it beside the others and "
            f"the {index.name} that lists them"
        )
    return index


def open_index(index: Path, open_shard: Callable[[Path], ModelFile]) -> ModelFile:
    shard_of = _shard_of_tensor(index)
    names = list(dict.fromkeys(shard_of.values()))
    if absent := [n for n in names if n != Path(n).name or not (index.parent / n).is_file()]:
        raise InvalidRequest(f"{index} lists the shard {listed(absent)}, which is not beside it")
    shards = {name: open_shard(index.parent / name) for name in names}

    def read() -> Model:
        parts = {name: shard.read() for name, shard in shards.items()}
        for tensor, name in shard_of.items():
            if tensor not in parts[name].tensors and tensor not in parts[name].tied:
                raise InvalidRequest(f"the shard {name} lacks {quoted(tensor)}, says {index}")
        return Model(
            {
                tensor: array
                for name, part in parts.items()
                for tensor, array in part.tensors.items()
                if shard_of.get(tensor, name) == name
            },
            {alias: tensor for part in parts.values() for alias, tensor in part.tied.items()},
            left_out=[entry for part in parts.values() for entry in part.left_out],
            is_ordered=False,
        )

    return ModelFile({n: size for s in shards.values() for n, size in s.sizes.items()}, read)


def _shard_of_tensor(index: Path) -> dict[str, str]:
    try:
        return msgspec.convert(json.loads(index.read_bytes()), _Index).weight_map
    except ValueError as error:
        raise InvalidRequest(f"{index} is not an index of shards: {error}") from None


def has_adapter(manifest: Manifest) -> bool:
    return any(_ADAPTER.search(spec.name) for spec in manifest.tensors)


def adapter_names(manifest: Manifest, folder: Path, also: Collection[str]) -> dict[str, str]:
    """Maps the saved name of each tensor of the adapter to its name in the job.

    Whatever else the job changes goes with it, such as biases and BatchNorm's statistics, and so
    do the frozen tensors that the base's own files lack, or whose saved names are in `also`.
    """
    names = [*(spec.name for spec in manifest.tensors), *manifest.tied]
    moving = {spec.name for spec in manifest.uploaded}
    moving |= {alias for alias, name in manifest.tied.items() if name in moving}
    adapter, outer = _trained_adapter(moving)
    config = _config(folder / ADAPTER_CONFIG)
    given = {f"{adapter}: {key}": setting_text(value) for key, value in config.items()}
    if problems := setting_differences(manifest.settings, given):
        raise InvalidRequest(f"{ADAPTER_CONFIG} is not the job's: {summarised(problems)}")
    moving |= {
        name
        for name in manifest.settings.get(NEW_IN_BASE, "").split(",")
        if name.startswith(outer) and ".original_module." not in name
    }
    saved = {}
    for name in names:
        found = _ADAPTER.search(name)
        if found and found[2] != adapter:
            continue
        saved_name = _ROOT + _without_adapter(name.removeprefix(outer))
        if found or name in moving or saved_name in also:
            if not name.startswith(outer) or (not found and ".lora_" in name):
                raise InvalidRequest(f"an adapter's file cannot hold {listed([name])}; {_REMEDY}")
            saved[saved_name] = name
    return saved


def _trained_adapter(moving: Iterable[str]) -> tuple[str, str]:
    """The adapter's name, and the base model's prefix, since it may lie in a LightningModule."""
    found = [match for name in moving if (match := _ADAPTER.search(name))]
    if all(match[1] == "modules_to_save" for match in found):
        raise InvalidRequest(f"the job trains no LoRA, IA3, LoHa or LoKr adapter; {_REMEDY}")
    adapters = {(match[2], "".join(match.string.partition(_ROOT)[:2])) for match in found}
    # transformers' own add_adapter wraps nothing around the base.
    adapters = {(name, outer if outer.endswith(_ROOT) else "") for name, outer in adapters}
    if len(adapters) > 1:
        names = sorted(name for name, _ in adapters)
        raise InvalidRequest(f"the job trains several adapters, {listed(names)}; {_REMEDY}")
    return adapters.pop()


def _without_adapter(name: str) -> str:
    name = _ADAPTER.sub(lambda found: "" if found[1] == "modules_to_save" else f".{found[1]}", name)
    return name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
