"""How many more rounds very unequal sites take under masks, by the equations in masking.proto."""

import numpy as np

_MOST_ROUNDS, _PROBLEMS = 1500, 100


def rounds_to_converge(a, b, rows, steps, lr, *, masked):
    """Each site's loss is ½ Σ a · (w − b)², so its steps have a closed form."""
    shares, rates = rows / rows.sum(), lr * steps
    optimum, reach = shares @ (a * b) / (shares @ a), (1 - (1 - lr * a) ** steps[:, None]) / a
    common = 1 / (shares @ (1 / rates))
    common /= 1 + (shares @ np.maximum(common / rates - 1, 0)) ** 2
    stretch, x, c_i = common / rates if masked else 1, 0 * optimum, 0 * a
    for number in range(1, _MOST_ROUNDS):
        c = shares @ c_i
        step = -reach * (a * (x - b) + c - c_i)
        x, c_i = x + (shares * stretch) @ step, c_i - c - step / rates[:, None]
        if np.linalg.norm(x - optimum) < 1e-6 * np.linalg.norm(optimum):
            return number
    return np.inf


def main():
    random = np.random.default_rng(0)
    for weighting in ("examples", "uniform"):
        ratios = []
        for _ in range(_PROBLEMS):
            rows = np.exp(random.uniform(0, 4, random.integers(3, 12)))
            a, b = (
                np.exp(random.uniform(-3, 0, (len(rows), 6))),
                random.normal(0, 3, (len(rows), 6)),
            )
            weights = rows if weighting == "examples" else np.ones(len(rows))
            problem = a, b, weights, np.ceil(rows), random.choice([0.05, 0.3, 1, 1.5])
            masked, clear = (rounds_to_converge(*problem, masked=each) for each in (True, False))
            ratios.append(masked / clear)
        print(f"by {weighting}: median {np.median(ratios):.2f}, at most {max(ratios):.1f} times")


if __name__ == "__main__":
    main()
