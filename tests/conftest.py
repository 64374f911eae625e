"""A test marked `ranks(1, 2)` runs its body on every rank of a world of each size."""

import inspect
import os
import re
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")

import pytest
from hypothesis import settings

from ranks import run_on_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
collect_ignore = ["scripts"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one case of each test that is not slow")


def pytest_ignore_collect(collection_path, config):
    """A file whose tests are all slow is not even imported, since that is slow too."""
    if config.getoption("quick") and collection_path.suffix == ".py":
        marks = re.search(r"^pytestmark = .*\.slow", collection_path.read_text(), re.MULTILINE)
        return True if marks else None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        quick = [item for item in items if not item.get_closest_marker("slow")]
        items[:] = {item.nodeid.partition("[")[0]: item for item in quick}.values()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by --quick")
    config.addinivalue_line("markers", "ranks(*sizes): run on real Gloo ranks")


@pytest.fixture(autouse=True)
def ranks():
    """The size of the world. The marker overrides it."""
    return 1


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("ranks", marker.args, ids="{}ranks".format)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    values = pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    run_on_ranks(values["ranks"], partial(pyfuncitem.obj, **arguments))
    return True
