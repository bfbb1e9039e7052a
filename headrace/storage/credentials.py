"""What goes wrong with Google's default credentials."""

from google.auth.exceptions import RefreshError, TransportError

NO_CREDENTIALS = (
    "No valid Google Cloud credentials for {}. Run `gcloud auth application-default login`, "
    "or set GOOGLE_APPLICATION_CREDENTIALS."
)


def is_failed_refresh(error: BaseException) -> bool:
    """The credentials may be fine: it is the token's server that did not answer."""
    if isinstance(error, RefreshError):
        return bool(error.retryable) or isinstance(error.__cause__, TransportError)
    return isinstance(error, TransportError)
