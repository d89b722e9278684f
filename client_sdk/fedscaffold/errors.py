"""The errors that fedscaffold raises."""


class FedScaffoldError(Exception):
    """The base of every error below."""


class InvalidRequest(FedScaffoldError, ValueError):
    """A name, address, tensor or other argument is wrong. Nothing has changed."""


class InvalidOption(InvalidRequest):
    """A job option is unknown, out of range or fixed."""


class InvalidUpdate(InvalidRequest):
    """An update was refused. The site may correct it and submit again."""


class LimitExceeded(FedScaffoldError):
    """The request is past one of the service's limits."""


class JobNotFound(FedScaffoldError):
    """The job never existed, or was deleted."""


class JobExists(FedScaffoldError):
    """The name is taken, and `exist_ok` is off or the existing job differs."""


class JobFailed(FedScaffoldError):
    """The job has stopped for the reason given. `Job.configure` resumes it."""


class MemberNotFound(FedScaffoldError):
    """No member of that name is enrolled."""


class Unauthenticated(FedScaffoldError):
    """The token is missing, wrong or revoked."""


class PermissionDenied(FedScaffoldError):
    """The credentials are valid, but not for this call, job or member."""


class TLSError(FedScaffoldError):
    """One end does not accept the other's certificate, or only one of them uses TLS."""


class MemberEvicted(PermissionDenied):
    """The member stays out until the coordinator enrolls it again."""


class ModelNotFound(FedScaffoldError):
    """The model does not exist yet, or is no longer kept."""


class WrongState(FedScaffoldError):
    """The call does not fit the job's state, such as closing a round that is not open."""


class MemberDisplaced(WrongState):
    """A newer process has enrolled under this member's name, and has taken this one's place."""


class PolicyRefusal(FedScaffoldError):
    """The site's own policy forbids what the job asks for. The message names the rule."""


class ServiceUnavailable(FedScaffoldError):
    """The service could not be reached, or could not start."""


class StorageError(ServiceUnavailable):
    """The service cannot use its state directory or database."""


class CorruptData(FedScaffoldError):
    """Stored data is missing or fails its checksum."""


class MissingExtra(FedScaffoldError, ImportError):
    """The feature needs an optional dependency, which the message names."""
