"""The part of training that runs in vLLM's workers, as their extension class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vllm.distributed import get_tp_group
from vllm.model_executor.drafters.dspark import PROBE
from vllm.model_executor.drafters.head import is_unquantized
from vllm.v1.worker.gpu.model_runner import ExecuteModelState
from vllm.v1.worker.gpu.spec_decode.burst.drafting.loading import outer_embedding_scale
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head

# The draft learns the target's distribution over this many of its likeliest tokens.
NUM_CANDIDATES = 32
ROWS_A_PASS = 1024


class FeatureWorker:
    """Every rank takes each call, since the embedding and the head are collectives."""

    model_runner: Any

    def start_recording(self, spans: Mapping[str, range]) -> None:
        """`spans` has the rows that each request's tokens will take in the result."""
        runner = self.model_runner
        self.recorded: list[torch.Tensor] = []

        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            state = runner.execute_model_state
            if state is not None:
                self._record_step(state, spans)
            return type(runner).sample_tokens(runner, *args, **kwargs)

        runner.sample_tokens = sample_tokens

    @torch.inference_mode()
    def take_recording(
        self, scored: Sequence[range], last_tap_is_normed: bool
    ) -> dict[str, torch.Tensor]:
        """Give all rows' features, and the target's best logits at `scored` rows."""
        del self.model_runner.sample_tokens
        (*taps, final), self.recorded = self.recorded, []
        model = self.model_runner.model
        if last_tap_is_normed and not hasattr(model, "get_mtp_target_hidden_states"):
            taps[-1] = final
        rows = torch.from_numpy(np.concatenate(scored)).to(final.device)
        best = []
        for part in rows.split(ROWS_A_PASS):
            if (logits := model.compute_logits(final[part])) is not None:
                best.append(logits.topk(min(NUM_CANDIDATES, logits.shape[1])))
        if not get_tp_group().is_first_rank:
            return {}
        return self._for_the_trainer(
            features=torch.cat(taps, 1),
            logits=torch.cat([each.values for each in best]),
            candidates=torch.cat([each.indices for each in best]),
        )

    @torch.no_grad()
    def lend_tables(self) -> dict[str, torch.Tensor]:
        """Give the embedding and the head whole, however they are split or packed."""
        target = text = self.model_runner.model
        if get_text_model := getattr(target, "get_language_model", None):
            text = get_text_model()
        decoder = getattr(text, "model", text)
        layer = getattr(decoder, "embed_tokens", None) or decoder.embedding
        applied = float(getattr(layer, "embed_scale", 1))
        scale = outer_embedding_scale(decoder) if applied == 1 else applied
        tables = dict(
            embedding=self._read_embedding(layer, applied),
            embedding_scale=torch.tensor(scale),
            head=self._read_head(get_target_lm_head(target, text)),
        )
        return self._for_the_trainer(**tables) if get_tp_group().is_first_rank else {}

    def device_of_rank(self) -> torch.device:
        return self.model_runner.device

    def _record_step(
        self, state: ExecuteModelState, spans: Mapping[str, range]
    ) -> None:
        batch, sources, rows = state.input_batch, [], []
        for index, name in enumerate(batch.req_ids):
            # The engine adds a suffix to request ids. A long prefill comes in chunks.
            span = spans[name if name in spans else name.rpartition("-")[0]]
            first, last = batch.query_start_loc_np[index : index + 2]
            chunk = span[batch.num_computed_tokens_np[index] :][: last - first]
            rows.append(np.arange(chunk.start, chunk.stop))
            sources.append(np.arange(first, first + len(chunk)))
        assert state.aux_hidden_states is not None and state.hidden_states is not None
        streams = [*state.aux_hidden_states, state.hidden_states]
        if not self.recorded:
            total = max(span.stop for span in spans.values())
            self.recorded = [x.new_empty(total, *x.shape[1:]) for x in streams]
        moves = np.stack([np.concatenate(sources), np.concatenate(rows)])
        source, destination = torch.from_numpy(moves).to(streams[0].device)
        for kept, stream in zip(self.recorded, streams, strict=True):
            kept[destination] = stream[source]

    def _read_embedding(self, layer: Any, applied_scale: float) -> torch.Tensor:
        size = self.model_runner.model_config.get_vocab_size()
        if is_unquantized(layer) and layer.tp_size == 1:
            return layer.weight.detach()[:size]
        tokens = torch.arange(size, device=self.model_runner.device)
        rows = [layer(part) / applied_scale for part in tokens.split(ROWS_A_PASS)]
        return torch.cat(rows)

    def _read_head(self, layer: Any) -> torch.Tensor:
        """A quantized head is read back through its own kernel, a column at a time."""
        config = self.model_runner.model_config
        size = config.get_vocab_size()
        if is_unquantized(layer) and layer.tp_size == 1:
            return layer.weight.detach()[:size]
        probes = PROBE * torch.eye(
            config.get_hidden_size(),
            dtype=config.dtype,
            device=self.model_runner.device,
        )
        columns = []
        for part in probes.split(ROWS_A_PASS):
            product = layer.quant_method.apply(layer, part)
            if layer.tp_size > 1:
                product = get_tp_group().all_gather(product)
            columns.append(product[:, :size].T / PROBE)
        return torch.cat(columns, 1)

    def _for_the_trainer(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """A lone worker is in the trainer's process, so its tensors need no copy."""
        parallel = self.model_runner.parallel_config
        if parallel.distributed_executor_backend == "uni":
            return tensors
        return {name: tensor.cpu() for name, tensor in tensors.items()}
