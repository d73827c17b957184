"""A worker extension through which tests look inside an engine, on every rank."""

import random
from collections import Counter
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from vllm.model_executor.drafters.bigram import Shortlist


class Drafted(NamedTuple):
    request: str
    anchor: int
    tokens: list[int]
    logits: torch.Tensor | None  # None after a CUDA graph
    confidences: torch.Tensor
    proposals: list[torch.Tensor]  # Tokens and probabilities, of our sampled drafts


def spread(shortlist, speculator):
    """The scores of the latest path or else of the shortlist, by token id."""
    rows, scores, d2t = shortlist
    if hasattr(speculator, "path"):
        scores = speculator.path.scores[: len(rows)]
    logits = scores.new_full((len(rows), speculator.vocab_size), -torch.inf)
    return logits.scatter(1, rows if d2t is None else rows + d2t[rows], scores)


class Probe:
    def live_classes(self):
        runner = self.model_runner
        parts = (runner.speculator, runner.rejection_sampler)
        parts += (getattr(runner.speculator, "model", None),)
        return [type(part).__name__ for part in parts]

    def has_our_runner(self):
        return any(
            c.__name__ == "BurstModelRunner" for c in type(self.model_runner).mro()
        )

    def draft_formats(self):
        speculator = self.model_runner.speculator
        return speculator.weight_format, speculator.head.describe()

    def draft_depth(self):
        return self.model_runner.speculator.draft_tokens.shape[1]

    def max_drafts(self):
        return self.model_runner.req_states.draft_tokens.shape[1]

    def has_trees(self):
        return self.model_runner.trees is not None

    def count_replays(self):
        runner, self.replays = self.model_runner, Counter()
        speculator = vars(runner.speculator)
        managers = [("target", runner.cudagraph_manager)] + [
            ("draft", part)
            for part in speculator.values()
            if hasattr(part, "run_fullgraph")
        ]
        for name, manager in managers:

            def replay(graph, name=name, real=manager.run_fullgraph):
                self.replays[name] += 1
                return real(graph)

            manager.run_fullgraph = replay

    def take_replays(self):
        return self.replays

    def record_candidates(self):
        """Of the batch's first request: its text's length, and the draft's logits."""
        runner, self.candidates = self.model_runner, []
        speculator = runner.speculator

        def propose(batch, *args, **named):
            drafts = type(speculator).propose(speculator, batch, *args, **named)
            if named["num_speculative_tokens"]:
                length = int(runner.req_states.total_len.gpu[batch.idx_mapping[0]])
                logits = speculator.planner.drafter.candidates.scores[0]
                self.candidates.append((length, logits.cpu().clone()))
            return drafts

        speculator.propose = propose

    def take_candidates(self):
        del self.model_runner.speculator.propose
        return self.candidates

    def update_draft(self, file, by_layer):
        """As vLLM's weight transfer does it, or else straight."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        speculator = self.model_runner.speculator
        with set_current_vllm_config(self.vllm_config), torch.device(self.device):
            if by_layer:
                reload.initialize_layerwise_reload(speculator.model)
            speculator.model.load_weights(load_file(file).items())
            if by_layer:
                reload.finalize_layerwise_reload(
                    speculator.model, speculator.draft_model_config
                )

    def draft_cache_dtypes(self):
        attentions = self.model_runner.speculator.model.model.attentions
        return {attention.attn.kv_cache.dtype for attention in attentions}

    def record_drafts(self, eager, script):
        self.script = script
        speculator, self.drafted, logits = self.model_runner.speculator, [], []
        shortlists, self.propose = [], speculator.propose

        def compute_logits(*args, **named):
            model = speculator.model
            logits.append(type(model).compute_logits(model, *args, **named))
            result = logits[-1]
            if isinstance(result, Shortlist):
                logits[-1] = spread(result, speculator)
            return result

        def shortlist(hidden):
            shortlists.append(
                type(speculator.model).shortlist(speculator.model, hidden)
            )
            return shortlists[-1]

        def propose(batch, *args, **named):
            logits.clear()
            if eager:
                named["is_profile"] = True  # Which skips the graph, and nothing else.
            tokens = self.propose(batch, *args, **named)
            if named["num_speculative_tokens"] == 0:  # All are in mid prefill.
                return tokens
            if shortlists:
                logits.append(spread(shortlists.pop(), speculator))
            rows = None
            # MTP has an entry for each depth that ran outside a graph.
            if sum(map(len, logits)) == tokens.numel():
                rows = torch.stack(logits, 1).cpu().view(*tokens.shape, -1)
            kept = getattr(speculator.draft_logits, "proposals", ())
            ends, rejected = batch.query_start_loc[1:], args[5]
            anchors = batch.positions[ends[: len(tokens)] - 1 - rejected] + 1
            self.drafted += [
                Drafted(
                    request,
                    int(anchors[i]),
                    tokens[i].tolist(),
                    None if rows is None else rows[i],
                    speculator.draft_token_confidence_probs[i].clone(),
                    [
                        table[batch.idx_mapping[i]].to("cpu", copy=True)
                        for table in kept
                    ],
                )
                for i, request in enumerate(batch.req_ids)
            ]
            return self.steered(batch, anchors, tokens) if self.script else tokens

        speculator.model.compute_logits, speculator.propose = compute_logits, propose
        speculator.model.shortlist = shortlist

    def steered(self, batch, anchors, tokens):
        """Drafts from the script, of which a varying number are right."""
        known, tokens = self.model_runner.req_states.all_token_ids.gpu, tokens.clone()
        for row, slot, anchor in zip(
            tokens, batch.idx_mapping, anchors.tolist(), strict=True
        ):
            past = known[slot, : anchor + 1].tolist()
            text = next((t for t in self.script if t[: anchor + 1] == past), [])
            right = random.Random(anchor).randint(0, len(row))
            for depth, token in enumerate(text[anchor + 1 :][: len(row)]):
                row[depth] = token ^ (depth == right)
        return tokens

    def forbid_synchronization(self):
        """From now on, a part of the step raises if the host waits for the GPU."""

        def guarded(call):
            def run(*args, **named):
                torch.cuda.set_sync_debug_mode("error")
                try:
                    return call(*args, **named)
                finally:
                    torch.cuda.set_sync_debug_mode("default")

            return run

        runner = self.model_runner
        for name in ("prepare_inputs", "prepare_attn", "sample", "postprocess_sampled"):
            setattr(runner, name, guarded(getattr(runner, name)))
        for name in {"prepare_propose", "propose"} & set(dir(runner.speculator)):
            setattr(runner.speculator, name, guarded(getattr(runner.speculator, name)))

    def take_drafts(self):
        speculator = self.model_runner.speculator
        del speculator.model.compute_logits, speculator.model.shortlist
        speculator.propose = self.propose
        return self.drafted
