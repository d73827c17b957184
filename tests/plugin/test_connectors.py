"""The hooks that a KV connector implements decide whether an engine has trees."""

import pytest

from tests.support.offloading import OffloadingConnector
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import example_connector
from vllm.v1.worker.gpu.spec_decode.burst.tree.connectors import (
    why_connector_needs_chains,
)


class ExampleConnector(example_connector.ExampleConnector):
    """It has the name and the hooks of a known class, but may store other tokens."""


class SavesAfterThePass(OffloadingConnector):
    def finish_forward(self):
        self.wait_for_save()


class LoadsByLayer(OffloadingConnector):
    def wait_for_layer_load(self, layer_name):
        self.arrivals[layer_name].wait()


def named(name, **fields):
    return dict(kv_connector=name, kv_role="kv_both", **fields)


def ours(name):
    return named(name, kv_connector_module_path=__name__)


def several(*members):
    return named("MultiConnector", kv_connector_extra_config={"connectors": members})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, None),
        (named("OffloadingConnector"), None),
        (named("SimpleCPUOffloadConnector"), None),
        (named("NixlConnector"), None),
        (named("MooncakeStoreConnector"), None),
        (named("MooncakeConnector"), None),
        (named("MooncakePullConnector"), None),
        (named("ExampleConnector"), None),
        (named("LMCacheConnectorV1"), "LMCacheConnectorV1"),
        (ours("ExampleConnector"), "ExampleConnector"),
        (ours("SavesAfterThePass"), "SavesAfterThePass"),
        (ours("LoadsByLayer"), None),
        (several(named("NixlConnector"), named("OffloadingConnector")), None),
        (
            several(named("NixlConnector"), several(named("LMCacheConnectorV1"))),
            "LMCacheConnectorV1",
        ),
    ],
)
def test_hooks_decide(fields, cause):
    transfer = KVTransferConfig(**fields)
    found = why_connector_needs_chains(transfer)
    assert (found and found.split()[0]) == cause
