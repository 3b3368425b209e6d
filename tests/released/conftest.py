from tests.live.conftest import fork_server, rig  # noqa: F401
