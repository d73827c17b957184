import torch

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class BanByPosition(LogitsProcessor):
    """For requests that ask, forbids the ids that have the position's parity."""

    def __init__(self, vllm_config, req_states):
        self.asked = torch.zeros(req_states.max_num_reqs, device=req_states.device) > 0

    def add_request(self, req_idx, sampling_params):
        self.asked[req_idx] = asked = bool(sampling_params.extra_args)
        return asked

    def apply(self, logits, ctx):
        ids = torch.arange(logits.shape[1], device=logits.device)
        banned = (ids + ctx.pos[:, None]) % 2 == 0
        rows = self.asked[ctx.expanded_idx_mapping, None]
        return logits.masked_fill_(banned & rows, -torch.inf)
