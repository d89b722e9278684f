import os
import subprocess
import sys


def run(script, directory, *arguments):
    command = [sys.executable, script, *map(str, arguments)]
    online = os.environ | {"HF_HUB_OFFLINE": "0"}  # for a pretrained model
    result = subprocess.run(command, cwd=directory, env=online, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout
