from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.harness import Fleet

settings.register_profile("treecast", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("treecast")


@pytest.fixture
def make_fleet(tmp_path):
    """make_fleet(3) is a broker, a coordinator and the agents d1, d2 and d3, all online."""
    with ExitStack() as stack:

        def make(devices, start=True, name="fleet", **options):
            fleet = stack.enter_context(Fleet(tmp_path / name, devices, **options))
            return fleet.start() if start else fleet

        yield make
