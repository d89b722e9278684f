"""The runs that the benchmark compares. Those named "head" correct what the default does."""

SITES = 10
SPLITS = ("one-label", "two-labels", "dirichlet", "iid")
TEST_SEEDS, TUNING_SEEDS = range(11, 21), (100,)

PLAIN = {"network": "lenet", "optimizer": "sgd", "lr": 0.01, "steps": 20, "batch": 32}
RECIPE = PLAIN | {"label_smoothing": 0.2, "cosine": True}
NORMED = RECIPE | {"network": "normed", "optimizer": "adam", "lr": 0.001}
PRIVATE = PLAIN | {"network": "small", "batch": 60, "epsilon": 3}

FEDAVG = {"algorithm": "fedavg"}
SERVER = {"server_momentum": 0.7, "averaging": 0.3}
EVERY_LAYER = {"corrected": ["*"]}
MASKS = {"secure_aggregation": True}
INT8 = {"compression": "int8", "download_compression": "int8"}


def both(name: str, config: dict, **options: int) -> dict[str, dict]:
    """With and without variates, and otherwise the same."""
    return {
        f"{name}/head": SERVER | {"config": config} | options,
        f"{name}/fedavg": SERVER | FEDAVG | {"config": config} | options,
    }


def pooled(name: str, config: dict) -> dict[str, dict]:
    """As many steps as all the sites take together."""
    return {f"{name}/pooled": FEDAVG | {"config": config | {"steps": SITES * config["steps"]}}}


EVERY_SPLIT = {
    "plain/head": {"config": PLAIN},
    "plain/fedavg": FEDAVG | {"config": PLAIN},
    **both("recipe", RECIPE),
    **both("normed", NORMED),
}
SETTINGS = {f"{split}/{name}": each for split in SPLITS for name, each in EVERY_SPLIT.items()} | {
    **pooled("none/plain", PLAIN),
    **pooled("none/normed", NORMED),
    **both("two-labels/faster", RECIPE | {"lr": 0.03}),
    **both("dirichlet/faster", RECIPE | {"lr": 0.03}),
    **both("one-label/shorter", RECIPE | {"lr": 0.02, "steps": 5}, rounds=160),
    **both("one-label/shorter-faster", RECIPE | {"lr": 0.05, "steps": 5}, rounds=160),
    "one-label/plain/every-layer": EVERY_LAYER | {"config": PLAIN},
    "two-labels/recipe/head-int8": SERVER | INT8 | {"config": RECIPE},
    "two-labels/recipe/head-masks": SERVER | MASKS | {"config": RECIPE},
    "two-labels/recipe/head-masks-16-bit": SERVER
    | MASKS
    | {"compression": "bfloat16", "config": RECIPE},
    "one-label/linear/scaffold": {"config": PLAIN | {"network": "linear"}},
    "one-label/linear/fedavg": FEDAVG | {"config": PLAIN | {"network": "linear"}},
    "two-labels/private/head": {"config": PRIVATE, "rounds": 10},
    "two-labels/private/every-layer": EVERY_LAYER | {"config": PRIVATE, "rounds": 10},
    "two-labels/private/fedavg": FEDAVG | {"config": PRIVATE, "rounds": 10},
}
REFITTED = ("one-label/recipe/head", "two-labels/recipe/head")
