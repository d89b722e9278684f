"""The coordinator starts the study. It has no patient's row, and can go offline afterwards."""

import math
import os
from pathlib import Path

from sklearn.linear_model import LogisticRegression

import fedscaffold.sklearn
from fedscaffold import TLS, Coordinator

NUMBERS = ["age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak"]
folder = Path(os.environ["FEDSCAFFOLD_CREDENTIALS"])
address, tls = os.environ["FEDSCAFFOLD_ADDRESS"], TLS(ca=folder / "ca.crt")
coordinator = Coordinator(address, token=folder / "admin.token", tls=tls)

if __name__ == "__main__":
    fedscaffold.sklearn.create_job(
        coordinator,
        "heart",
        LogisticRegression(C=math.inf),
        features=[*NUMBERS, "cp", "restecg"],
        categories={"cp": [1, 2, 3, 4], "restecg": [0, 1, 2]},
        reference={"cp": 1, "restecg": 0},
        missing="drop",
        describe_sites=True,
        sites=["cleveland", "hungarian", "switzerland", "va"],
    )
