import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return tiny.save_draft(tmp_path_factory.mktemp("draft"))
