"""Tiny drafts that make one token a pass, on targets with four likely tokens."""

import shutil
from itertools import chain

import torch
import transformers as hf

from tests.support import families, tiny
from tests.support.engines import OURS
from tests.support.oracle import Oracle
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import Beams
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.reference import beam_paths


class MiMoConfig(hf.Qwen2Config):
    """Xiaomi's checkpoints bring this class as remote code."""

    model_type = "mimo"


hf.AutoConfig.register("mimo", MiMoConfig, exist_ok=True)


class DenseMiMo(families.Family):
    """MiMo-7B's layers: Qwen2's plain attention."""

    blanks_first_token = True
    mtp_class = "MiMoMTP"
    mtp_changes = {"layer_types": [families.FULL]}  # noqa: RUF012
    names = {  # noqa: RUF012
        "token_norm": "model.mtp_layers.0.token_layernorm",
        "hidden_norm": "model.mtp_layers.0.hidden_layernorm",
        "join": "model.mtp_layers.0.input_proj",
        "model.norm": "model.mtp_layers.0.final_layernorm",
        "model.layers": "model.mtp_layers",
    }

    def whole_model(self):
        shape = families.SHAPE | tiny.WIDE | dict(num_attention_heads=2, head_dim=32)
        return hf.Qwen2ForCausalLM(hf.Qwen2Config(**shape))

    def published(self, tensors):
        """Its projection takes the hidden state first, from before the final norm.

        With no weights in that norm, the oracle's hidden state is as good.
        """
        tensors["model.norm.weight"].fill_(1)
        name = "model.mtp_layers.0.input_proj.weight"
        return tensors | {name: tensors[name].roll(len(tensors[name]), 1)}

    def served_folder(self):
        xiaomi = dict(
            model_type="mimo",
            architectures=["MiMoForCausalLM"],
            num_nextn_predict_layers=1,
        )
        copy = shutil.copytree(self.folder, f"{self.folder}-served", dirs_exist_ok=True)
        return tiny.edit(str(copy), xiaomi)


class Standalone:
    """The target with noise in its weights, as a `draft_model` and its own oracle."""

    live = ["BurstStandaloneSpeculator", OURS[1], "MistralForCausalLM"]  # noqa: RUF012

    def __init__(self, target, folder):
        torch.manual_seed(3)
        self.folder = str(shutil.copytree(target, folder / "draft"))
        tiny.rewrite(
            self.folder,
            lambda tensors: {
                name: x * (1 + 0.2 * torch.randn_like(x)) for name, x in tensors.items()
            },
        )
        self.oracle, self.model = Oracle(target), Oracle(self.folder).target

    def spec(self, drafts=3, **options):
        return dict(model=self.folder, num_speculative_tokens=drafts, **options)

    @torch.no_grad()
    def draft_scores(self, text, anchor, drafts):
        tokens = torch.tensor([[*text[: anchor + 1], *drafts[:-1]]])
        return self.model(tokens).logits[0, anchor:]


def predictable(family):
    """The MTP layer shares the head, so its runners-up are often right."""
    tiny.rewrite(family.folder, tiny.four_likely)
    family.oracle = Oracle(family.folder)
    return family


def check_room(tables, batch, speculator):
    """A beam beyond its request's pages would overwrite another request's cache."""
    roots = speculator.roots[: batch.num_reqs].cpu()
    ends = roots + (speculator.plan.depth - 1) * speculator.num_beams
    for group in chain(*speculator.attn_groups):
        index = group.kv_cache_group_id
        pages = tables.num_blocks.np[index, batch.idx_mapping_np]
        assert (ends.numpy() < pages * tables.block_sizes[index]).all()


def record_passes(worker):
    """Give a list that gets each request's drafts, and the path accepted before.

    The drafts are the alternatives and their scores, by the path that they follow.
    """
    runner, drafted = worker.model_runner, []
    speculator = runner.speculator

    def propose(batch, *args, **named):
        nodes = type(speculator).propose(speculator, batch, *args, **named)
        beams = Beams(*(x.to("cpu", copy=True) for x in speculator.planner.beams.beams))
        if speculator.beam_pass and named["num_speculative_tokens"]:
            check_room(runner.block_tables, batch, speculator)
        paths, num_sampled = runner.trees.accepted, args[4].tolist()
        lengths = runner.req_states.total_len.gpu[batch.idx_mapping].tolist()
        for i, request in enumerate(batch.req_ids):
            if named["num_speculative_tokens"] and num_sampled[i]:
                path = paths.nodes[i, : paths.lengths[i]].tolist() if paths else []
                offered = {
                    line: [x[i, len(line), place] for x in beams[:2]]
                    for line, place in beam_paths(beams, i).items()
                }
                request = request.rpartition("-")[0]  # The engine adds a suffix.
                drafted.append((request, lengths[i] - 1, path, offered))
        return nodes

    speculator.propose = propose
    return drafted


def passes_of(offered):
    return 1 + max(map(len, offered))


def beams_of(offered):
    return sum(len(line) == 1 for line in offered)


def check_passes(oracle, outputs, drafted, tolerance):
    """Every pass scores as the oracle does, which reads the text as a chain.

    Each step has its chain checked, and one of its other beams in turn.
    Give how many of these drafts follow a path whose rows had to move.
    """
    texts = {
        o.request_id: [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    moved = 0
    for step, (request, anchor, path, offered) in enumerate(drafted):
        if anchor >= len(text := texts[request]):
            continue
        own, *others = (x for x in offered if len(x) + 1 == passes_of(offered))
        for line in own, *others[step % max(len(others), 1) :][:1]:
            rows = (offered[line[:depth]] for depth in range(len(line) + 1))
            tokens, scores = map(torch.stack, zip(*rows, strict=True))
            expected = oracle.draft_scores(text, anchor, [*line, 0])
            torch.testing.assert_close(
                scores, expected.gather(1, tokens), atol=tolerance, rtol=0
            )
        moved += path != list(range(len(path)))
    return moved
