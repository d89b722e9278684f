"""The positional arguments that many commands take."""

from typing import Annotated

import typer

JobName = Annotated[str, typer.Argument(metavar="JOB", help="The job's name.")]
