from contextlib import ExitStack

import pytest

from tests.vm.harness.architectures import ARCHITECTURES
from tests.vm.harness.guest import Guest
from tests.vm.harness.images import image

# A first test also builds its image. Every wait on a guest has its own, shorter deadline.
TIMEOUT_S = 3600


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.fixture(params=ARCHITECTURES)
def arch(request):
    return request.param


@pytest.fixture
def boot(tmp_path):
    """Boots the test's one guest, from an image or an architecture's name, with Guest's options."""
    with ExitStack() as stack:

        def boot(source="x86_64", **options):
            chosen = image(source) if isinstance(source, str) else source
            return stack.enter_context(Guest(chosen, tmp_path, **options))

        yield boot
