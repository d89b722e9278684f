"""One hospital: fedscaffold site run INVITATION -- python train_site.py DATA_FILE"""

import sys

import pandas as pd
from sklearn.model_selection import train_test_split

import fedscaffold.sklearn
from fedscaffold import Client

COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]

with Client.from_environment() as client:
    table = pd.read_csv(sys.argv[1], names=[*COLUMNS, "slope", "ca", "thal", "ill"], na_values="?")
    table["ill"] = table.ill > 0
    complete = table.dropna(subset=COLUMNS)  # FLamby's test rows are drawn from these
    strata = complete.ill if complete.ill.value_counts().min() > 2 else None
    _, test = train_test_split(complete, train_size=0.66, random_state=43, stratify=strata)
    rest = table.drop(test.index)
    fedscaffold.sklearn.train(client, rest, rest.ill, test=(test, test.ill))
