"""Whether the user has asked for a cluster."""

from joblib.parallel import get_active_backend


def is_configured() -> bool:
    """Whether a backend other than joblib's own local ones is active, such as Dask's or Ray's."""
    return type(get_active_backend()[0]).__module__ not in ("joblib._parallel_backends", "joblib.parallel")
