"""Puts our speculator and verifier into the V2 model runner."""

from functools import cache, wraps
from importlib.metadata import version
from typing import Any

import torch

from vllm.config import SpeculativeConfig, VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.plugins.burst import (
    grammars,
    graphs,
    is_enabled,
    measured,
    reports,
    timing,
    trees,
    trimming,
)
from vllm.plugins.burst.config import BurstConfig, reason_for_stock
from vllm.plugins.burst.sampler import BurstRejectionSampler
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.budget import Menu
from vllm.v1.worker.gpu.spec_decode.burst.options import Options
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

logger = init_logger(__name__)


class SpeculatorChoice(BaseSpeculator):
    """Builds our speculator or stock's.

    The runner asks for a class, and only this call sees the engine's whole config.
    """

    def __new__(cls, vllm_config: VllmConfig, device: torch.device) -> Any:
        assert vllm_config.speculative_config is not None
        method = vllm_config.speculative_config.speculator_config
        assert isinstance(method, BurstConfig) and method.stock_speculator
        options = Options.of(vllm_config.speculative_config)
        if reason := reason_for_stock(vllm_config):
            if options.draft_depth:  # Stock would take the budget for the depth.
                raise ValueError(f"verify_budget does not work with {reason}.")
            logger.warning_once(
                "vllm-burst is inactive: stock vLLM serves %s with %s.",
                method.label,
                reason,
            )
            return resolve_obj_by_qualname(method.stock_speculator)(vllm_config, device)
        # The runner has no hook for this class. Rebinding the name leaves
        # `worker_cls` and `worker_extension_cls` free for the user.
        vars(model_runner)["RejectionSampler"] = build_rejection_sampler
        _reach_runners()
        return resolve_obj_by_qualname(method.own_speculator)(vllm_config, device)


@cache
def _reach_runners() -> None:
    """A speculator is never shown its runner, so this waits for one to load."""
    load = model_runner.GPUModelRunner.load_model

    @wraps(load)
    def load_model(runner: Any, *args: Any, **named: Any) -> None:
        load(runner, *args, **named)
        if isinstance(runner.rejection_sampler, BurstRejectionSampler):
            _attach(runner, Options.of(runner.speculative_config))

    model_runner.GPUModelRunner.load_model = load_model  # type: ignore[assignment, method-assign]


def _attach_kernels(runner: Any, options: Options) -> None:
    """They import vLLM's quantized backends, which other engines need not wait for."""

    def shapes_for(option: bool | str, table: dict) -> dict[tuple, int] | None:
        """None stands for all."""
        if option != "auto":
            return None if option else {}
        return measured.here(table) if runner.model_config.quantization else {}

    if (shapes := shapes_for(options.small_batch_experts, measured.EXPERTS)) != {}:
        from vllm.plugins.burst import experts

        experts.attach(runner.model, shapes)
    if (shapes := shapes_for(options.small_batch_linear, measured.LINEAR)) != {}:
        from vllm.plugins.burst import linear

        linear.attach(runner.model, options.linear_crossover, shapes)


def _attach(runner: Any, options: Options) -> None:
    _attach_kernels(runner, options)
    if options.token_trees:
        trees.attach(runner)
    if is_auto := options.verify_budget == "auto":
        menu = Menu.of(runner.vllm_config, runner.speculator.trees is not None)
        graphs.attach(runner, menu)
        grammars.limit_in_runner(runner, menu.depth)
        if menu.has_trees:
            trimming.attach(runner, menu)
            graphs.admit_prefills(runner)
        logger.info_once("Each step verifies 0 to %d drafts a request.", menu.most)
    if options.time_steps:
        timing.attach(runner)
    if is_auto or options.context_lookup or options.token_trees or options.time_steps:
        reports.attach(runner)


def build_rejection_sampler(
    sampler: Sampler, spec: SpeculativeConfig, device: torch.device, **kwargs: Any
) -> RejectionSampler:
    """Ours beside our speculator, and stock's for other engines in this process."""
    config, method = get_current_vllm_config(), spec.speculator_config
    if (
        not is_enabled()
        or not isinstance(method, BurstConfig)
        or reason_for_stock(config)
    ):
        return RejectionSampler(sampler, spec, device, **kwargs)
    verifier = BurstRejectionSampler(sampler, spec, device)
    logger.info_once(
        "vllm-burst %s is active: %s drafter (%d %s drafts a step), %s verifier, "
        "%s. Set VLLM_BURST=0 for stock.",
        version("vllm-burst"),
        method.label,
        Options.of(spec).draft_depth or spec.num_speculative_tokens,
        spec.draft_sample_method,
        spec.rejection_sample_method,
        "Triton kernels" if device.type == "cuda" else "PyTorch path",
    )
    return verifier
