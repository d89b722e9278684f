"""The rules of the source's structure that import-linter cannot state."""

import subprocess
import sys


def test_the_contract_and_the_rules_load_without_grpc():
    program = """
import pkgutil, sys
for name in "fedscaffold._contract", "fedscaffold_service.rules", "fedscaffold_service.algorithms":
    for module in pkgutil.iter_modules(pkgutil.resolve_name(name).__path__, f"{name}."):
        __import__(module.name)
print("grpc" in sys.modules, "fedscaffold_service.rules.closing" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False True\n"
