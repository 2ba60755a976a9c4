"""Starting a Ray that stays on this machine, or joining the user's own.

Left alone, a local Ray finds its address by aiming a socket at a public DNS server and listens on every
interface. Even with the dashboard and usage reporting off, it starts the dashboard's process, which asks
three clouds' metadata addresses where it runs. Ray has no public switch for that last, so the names below
are private ones: if a release moves them, nothing is started.
"""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from flashgcg.errors import InputError, first_line

_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this means loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # loopback is open to the machine's other users
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_LONGEST_FOLDER = 16  # Ray's sockets lie deep below it, and their paths may have 107 bytes
_OBJECT_STORE_BYTES = 2**28  # checkpoints are small, and what does not fit goes to disk


@contextmanager
def _stopping(ray: Any) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        ray.shutdown()
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """A Ray on loopback, for the length of the block."""
    with ExitStack() as stack:
        stack.enter_context(
            patch.dict(os.environ, _LOCAL_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})
        )
        import ray

        try:
            from ray._private import node, ray_constants
            from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
            stack.enter_context(patch.object(node.Node, "start_api_server", lambda *_, **__: None))
            Config.initialize("")  # an earlier import has read the environment
            AuthenticationTokenLoader.instance().reset_cache()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"Ray {ray.__version__} cannot be kept to this machine ({first_line(error)}). Install the "
                "version that flashgcg[ray] asks for, or start Ray yourself and give its address."
            ) from error
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_FOLDER else "/tmp"
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(None, "ray", parent, ignore_cleanup_errors=True)
        )
        stack.enter_context(_stopping(ray))
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # finding a TPU's type asks a metadata address
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
            **_QUIET,
        )
        yield


@contextmanager
def cluster(address: str) -> Iterator[None]:
    """A connection to the user's cluster, for the length of the block."""
    import ray

    with _stopping(ray):
        try:
            ray.init(address, **_QUIET)
        except Exception as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {first_line(error).rstrip('.')}. Check the "
                "address, the token, and that its Ray and Python versions are this machine's."
            ) from error
        yield
