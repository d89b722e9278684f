"""create_job.py DIRECTORY: creates the job, and writes DIRECTORY/SITE/site.json for each site."""

import json
import subprocess
import sys
from pathlib import Path

from settings import ACCESS, JOB, ROUNDS
from task import SITES, initial_weights

from fedscaffold import Coordinator

with Coordinator(**ACCESS) as coordinator:
    job = coordinator.create_job(JOB, {"w": initial_weights()}, rounds=ROUNDS, exist_ok=True)
    members = job.status().members

for site in SITES:
    invitation = Path(sys.argv[1], site, "site.json")
    invited_to = json.loads(invitation.read_text())["job"] if invitation.exists() else None
    # A second invitation would end the token of a site that is running.
    if site not in members or invited_to != JOB:
        invitation.parent.mkdir(parents=True, exist_ok=True)
        invitation.unlink(missing_ok=True)
        subprocess.run(["fedscaffold", "member", "invite", JOB, site, "-o", invitation], check=True)
