"""Each way of training gives with masks what it gives in the clear."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import fedscaffold.sklearn
import fedscaffold.torch
from fedscaffold_service.cli.demo import digits  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
