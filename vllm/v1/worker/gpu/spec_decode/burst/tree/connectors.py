"""Says which KV connectors can work beside trees, by the hooks that they implement.

The cache differs from a chain's only from the target's pass until the commit. The
runner commits before it starts the copy of the step's output, and before any later
hook. A connector can thus see a tree's rows only from a hook of the pass itself.
"""

import dis
from collections.abc import Iterator
from inspect import isfunction

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

SAVING_HOOKS = "save_kv_layer", "finish_forward"
# These save during the pass, but only a prompt's rows, which never move. A subclass
# may save others.
SAVE_ONLY_PROMPTS = {
    f"vllm.distributed.kv_transfer.kv_connector.v1.{name}"
    for name in (
        "example_connector.ExampleConnector",
        "mooncake.mooncake_connector.MooncakeConnector",
        "mooncake.mooncake_pull_connector.MooncakePullConnector",
    )
}
# A function whose body is `pass`, `return` or a docstring has no other instructions.
IDLE_INSTRUCTIONS = {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}


def _connectors(transfer: KVTransferConfig | None) -> Iterator[type]:
    """A `MultiConnector` only passes each hook on, so its members stand for it."""
    if transfer is None or not transfer.is_kv_transfer_instance:
        return
    connector = KVConnectorFactory.get_connector_class(transfer)
    if connector is not MultiConnector:
        yield connector
        return
    for member in transfer.get_from_extra_config("connectors", ()):
        yield from _connectors(KVTransferConfig(**member))


def _saves_during_pass(connector: type) -> bool:
    """`save_kv_layer` is abstract, so a connector that needs none has an empty one."""
    return any(
        not isfunction(hook := getattr(connector, name))
        or any(step.opname not in IDLE_INSTRUCTIONS for step in dis.Bytecode(hook))
        for name in SAVING_HOOKS
    )


def why_connector_needs_chains(transfer: KVTransferConfig | None) -> str | None:
    for connector in _connectors(transfer):
        path = f"{connector.__module__}.{connector.__qualname__}"
        if path not in SAVE_ONLY_PROMPTS and _saves_during_pass(connector):
            return f"{connector.__name__} may save KV before a tree is verified"
    return None
