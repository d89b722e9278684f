"""`job export`: a kept model as a file."""

from pathlib import Path
from typing import Annotated

import typer

from fedscaffold import InvalidRequest
from fedscaffold._contract.checks import listed, quoted
from fedscaffold._contract.files import replacing
from fedscaffold._contract.manifest import Manifest
from fedscaffold._contract.own_statistics import remedy
from fedscaffold._contract.records import ModelChoice
from fedscaffold._tooling import manifest_of
from fedscaffold_service.cli.connecting import NamedJob
from fedscaffold_service.cli.job.model_files import open_model, pretrained, writer_of
from fedscaffold_service.cli.output import byte_size, counted, say, warn

_COEFFICIENTS = "coefficients"


def export(
    job: NamedJob,
    file: Annotated[Path, typer.Argument(help="Where to write it: a file, or a folder.")],
    model: Annotated[
        str, typer.Option(metavar="N|best|average|latest", help="Which of the kept models.")
    ] = "latest",
) -> None:
    """Write a job's model to a .safetensors, .npz or PyTorch file, or for from_pretrained.

    A folder with a config.json gets the model, and one with an adapter_config.json the adapter.
    """
    choice, manifest, is_folder = model_choice(model), manifest_of(job), file.is_dir()
    if is_folder:
        file = pretrained.file_to_write(file)
    write, adapter = writer_of(file), _adapter_for(file, manifest, is_folder=is_folder)
    # A study's other tensors are sums over the patients, such as the Hessian.
    is_study = {"study", "gradient", _COEFFICIENTS} <= {spec.name for spec in manifest.tensors}
    chosen = {_COEFFICIENTS: _COEFFICIENTS} if is_study else adapter
    with replacing(file, keep="mode") as draft:
        tensors = job.weights(choice)
        if chosen:
            tensors = {saved: tensors[name] for saved, name in chosen.items()}
        write(tensors, None if chosen else manifest.kinds, draft)
    if manifest.local:
        warn(
            f"{file} lacks {listed(manifest.local)}, which stay on each site; for a whole model, "
            "give the file's tensors and the site's state_dir to fedscaffold.torch.load there"
        )
    status = job.status()
    if misfits := [m.name for m in status.members.values() if m.needs_own_statistics]:
        warn(remedy(misfits))
    elif status.state == "finished":  # which may say that a site was left out
        say(f"Job {job.name} has {status.detail}.")
    which = f"model {choice}" if isinstance(choice, int) else f"the {choice or 'latest'} model"
    which = f"the adapter of {which}" if adapter else which
    which = f"the standardised coefficients of {which}" if is_study else which
    size = byte_size(file.stat().st_size)
    say(f"Wrote {which} to {file} ({counted(len(tensors), 'tensor')}, {size}).")


def _adapter_for(file: Path, manifest: Manifest, *, is_folder: bool) -> dict[str, str] | None:
    """The adapter's names, if the file is one that peft would load."""
    if file.stem == "adapter_model" and (is_folder or pretrained.has_adapter(manifest)):
        # peft itself saves some frozen tensors too, such as embeddings that were resized.
        also = open_model(file).sizes if file.exists() else ()
        return pretrained.adapter_names(manifest, file.parent, also)
    if pretrained.has_adapter(manifest) and file.name in pretrained.WEIGHTS:
        problem = (
            "from_pretrained would not find the weights of a peft model under their names; "
            f"export to a folder with the adapter's {pretrained.ADAPTER_CONFIG}"
        )
        if is_folder:
            raise InvalidRequest(problem)
        warn(problem)
    return None


def model_choice(text: str) -> ModelChoice:
    word = text.strip().lower()
    if word == "latest":
        return None
    if word == "best":
        return "best"
    if word == "average":
        return "average"
    try:
        return int(word)
    except ValueError:
        raise InvalidRequest(
            f"--model takes a number, best, average or latest, not {quoted(text)}"
        ) from None
