from sklearn.linear_model import LogisticRegression

from fedscaffold.sklearn import create_job


def test_a_study_is_not_called_fedavg(cli, coordinator, job_name):
    create_job(coordinator, job_name, LogisticRegression(), features=["age"])
    text = cli("job", "status", job_name)
    assert "Regression study. Masks are off" in text
    assert "fedavg" not in text.lower()
