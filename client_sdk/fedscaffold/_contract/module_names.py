"""What a PyTorch model's names and settings mean, for a site's model and for a file alike."""

import re
from collections.abc import Collection

from fedscaffold._contract.checks import quoted
from fedscaffold.errors import InvalidRequest

# Opacus's and torch.compile's. DataParallel's "module" is also a name that users choose.
_WRAPPER_ATTRIBUTES = ("_module", "_orig_mod")
NEW_IN_BASE = "frozen tensors that from_pretrained made up"
"""The setting that lists them, with commas."""
_LOSS_WEIGHT = re.compile(
    r"(.*[._])?((pos|class|label|loss|b?ce)_?weights?|(loss|criterion)(_\w+|\d*)\.(weight|alpha))",
    re.IGNORECASE,
)


def without_wrappers(names: Collection[str], parallel: Collection[str] = ()) -> dict[str, str]:
    """Maps each name to the one that a job knows it by.

    `parallel` are the paths of the submodules that DataParallel and its kin hold.
    """
    plain = [_unwrapped(name.split("."), parallel) if "mod" in name else name for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return dict(zip(names, plain, strict=True))


def name_clash(name: str) -> InvalidRequest:
    return InvalidRequest(f"two tensors are named {quoted(name)} without their wrappers")


def is_extra_state(name: str) -> bool:
    """Whether it holds what a module's `get_extra_state` returned."""
    return name.rpartition(".")[2] == "_extra_state"


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var")


def is_loss_weight(name: str) -> bool:
    """Whether it is named as a loss's weights for its classes usually are."""
    return bool(_LOSS_WEIGHT.fullmatch(name))


def setting_text(value: object) -> str:
    """The same text for 8 and 8.0, or for 1 and (1, 1). It is empty for what is not plain."""
    match value:
        case bool() | str():
            return str(value)
        case int() | float():
            return f"{value:.7g}"
        case tuple() | list():
            parts = [setting_text(part) for part in value]
            return parts[0] if len(set(parts)) == 1 else ", ".join(parts)
        case dict():
            parts = [f"{key}={setting_text(value[key])}" for key in sorted(value, key=str)]
            return ", ".join(parts) or "empty"
    return ""


def _unwrapped(parts: list[str], parallel: Collection[str]) -> str:
    modules = [
        part
        for index, part in enumerate(parts[:-1])
        if part not in _WRAPPER_ATTRIBUTES
        and not (part == "module" and ".".join(parts[: index + 1]) in parallel)
    ]
    return ".".join([*modules, parts[-1]])
