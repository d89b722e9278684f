"""Made-up patients of 18 centres, from a dozen rows to 600."""

import numpy as np

COVARIATES = ["decades of age", "smoker", "treated"]
ROWS = [600, 450, 300, 200, 120, 80, 60, 45, 35, 30, 25, 20, 18, 16, 15, 14, 13, 12]
CENTRES = {f"centre-{number}": rows for number, rows in enumerate(ROWS, 1)}


def patients(centre: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each patient's covariates, the time of follow-up, and whether it ended in death.

    The treatment helps at the large centres, and harms at the small ones.
    """
    rows = CENTRES[centre]
    random = np.random.default_rng(rows)
    age = random.normal(random.uniform(5.5, 7), 1, rows)
    X = np.column_stack([age, random.random(rows) < 0.3, random.random(rows) < 0.5])
    effects = [0.4, 0.6, -0.5 if rows >= 100 else 0.5]
    baseline = random.uniform(0.005, 0.02)
    death = random.exponential(1 / (baseline * np.exp(X @ effects)))
    last_visit = random.uniform(2, 15, rows)
    return X, np.minimum(death, last_visit), death <= last_visit
