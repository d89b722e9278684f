"""How the members' contributions travel and are added up. Each folder is one way of doing it."""

from fedscaffold._contract.options import JobOptions
from fedscaffold_service.aggregation import clear, masked
from fedscaffold_service.aggregation.interface import Aggregation


def aggregation_of(options: JobOptions) -> Aggregation:
    """The aggregation of a job with these options. It must not change during the job."""
    return masked if options.secure_aggregation else clear
