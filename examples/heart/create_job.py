"""The coordinator starts the study. It has no patient's row, and can go offline afterwards."""

import os
from pathlib import Path

from sklearn.linear_model import LogisticRegression

import fedscaffold.sklearn
from fedscaffold import TLS, Coordinator

NUMBERS = ["age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak"]
# As in FLamby, cp = 1 and restecg = 0 are the references, and the other values get 0/1 columns.
INDICATORS = ["cp_2", "cp_3", "cp_4", "restecg_1", "restecg_2"]


def connect():
    folder = Path(os.environ["FEDSCAFFOLD_CREDENTIALS"])
    address, tls = os.environ["FEDSCAFFOLD_ADDRESS"], TLS(ca=folder / "ca.crt")
    return Coordinator(address, token=folder / "admin.token", tls=tls)


if __name__ == "__main__":
    with connect() as coordinator:
        fedscaffold.sklearn.create_job(
            coordinator, "heart", LogisticRegression(), features=NUMBERS + INDICATORS
        )
