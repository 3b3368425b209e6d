from tests.live.conftest import rig  # noqa: F401
