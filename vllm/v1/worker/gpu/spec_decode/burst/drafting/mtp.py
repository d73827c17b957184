"""Serves MTP, the layers inside a target that draft for it."""

from vllm.v1.worker.gpu.spec_decode.burst.drafting.autoregressive import (
    TokenByTokenSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.features import FeatureSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import (
    MultiModuleMTPSpeculator,
)


class BurstMTPSpeculator(FeatureSpeculator, MTPSpeculator):
    """Runs one MTP layer for every draft."""


class BurstMultiModuleMTPSpeculator(TokenByTokenSpeculator, MultiModuleMTPSpeculator):
    """Has an MTP layer for each draft, and keeps vLLM's loop over them."""
