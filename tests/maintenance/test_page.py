from tests.docs.running import run_examples


def test_the_deployment_pages_examples_run(tmp_path):
    run_examples("docs/deployment.md", tmp_path, service=False)
