"""Tiny random targets of the families with hybrid caches, experts or MTP layers."""

import copy
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from tests.support import tiny
from tests.support.oracle import Oracle

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
SHAPE = dict(tiny.SHAPE, num_hidden_layers=tiny.DEPTH, eos_token_id=1, bos_token_id=2)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
QWEN = dict(
    SHAPE,
    layer_types=[LINEAR, FULL] * 2,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    mtp_num_hidden_layers=1,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e4,
        partial_rotary_factor=0.25,
        mrope_section=[3, 3, 2],
        mrope_interleaved=True,
    ),
)
# DeepSeek-V3's sizes, which are the ones that a GPU's backends take.
PUBLIC_LATENTS = dict(
    num_attention_heads=16,
    num_key_value_heads=16,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=4096,
)


class Family:
    """Saves a target with an MTP layer, and is the oracle for that layer.

    transformers has no MTP. Here it is a model of one layer, fed a projection.
    """

    # The checkpoint's names for the parts of `self.mtp`, by prefix.
    names: dict[str, str]
    engine_options = {}  # noqa: RUF012
    blanks_first_token = False

    def __init__(self, folder):
        torch.manual_seed(2)
        self.folder = tiny.save(self.whole_model(), folder)
        self.oracle = Oracle(self.folder)
        config = copy.deepcopy(self.oracle.target.config)
        config.update(dict(num_hidden_layers=1, **self.mtp_changes))
        body, size = hf.AutoModelForCausalLM.from_config(config), config.hidden_size
        norm = type(body.model.norm)
        body.token_norm, body.hidden_norm = (
            norm(size, config.rms_norm_eps) for _ in range(2)
        )
        body.join = nn.Linear(2 * size, size, bias=False)
        self.mtp = body.eval()
        saved = load_file(f"{tiny.save(body, folder / 'mtp')}/model.safetensors")
        renamed = {}
        for name, tensor in saved.items():
            if old := next((old for old in self.names if name.startswith(old)), None):
                renamed[name.replace(old, self.names[old], 1)] = tensor
        tiny.rewrite(folder, lambda tensors: self.published(tensors | renamed))

    def published(self, tensors):
        return tensors

    def served_folder(self):
        return self.folder

    def continued(self, prompt, tokens):
        return self.oracle.continued(prompt, tokens)

    @torch.no_grad()
    def draft_scores(self, text, anchor, drafts):
        """Row p joins the hidden state at p with the token at p + 1."""
        target, mtp = self.oracle.target, self.mtp
        hidden = target.model(torch.tensor([text[:anchor]])).last_hidden_state
        tokens = torch.tensor([[*text[1 : anchor + 1], *drafts]])
        embedded = target.model.embed_tokens(tokens)
        embedded[:, 0] *= not self.blanks_first_token
        for _ in drafts:
            parts = (
                mtp.token_norm(embedded[:, : hidden.shape[1]]),
                mtp.hidden_norm(hidden),
            )
            out = mtp.model(inputs_embeds=mtp.join(torch.cat(parts, 2)))
            hidden = torch.cat([hidden, out.last_hidden_state[:, -1:]], 1)
        return target.lm_head(hidden[0, anchor:])


class QwenMoe(Family):
    """Qwen3.6-35B-A3B's layers: gated delta net, full attention and experts."""

    mtp_class = "Qwen3_5MoeMTP"
    mtp_changes = {"layer_types": [FULL]}  # noqa: RUF012
    names = {  # noqa: RUF012
        "token_norm": "mtp.pre_fc_norm_embedding",
        "hidden_norm": "mtp.pre_fc_norm_hidden",
        "join": "mtp.fc",
        **{
            f"model.{wrapper}{part}": f"mtp.{part}"
            for wrapper in ("", "language_model.")
            for part in ("layers", "norm")
        },
    }

    def whole_model(self):
        shape = dict(QWEN, num_experts=4, shared_expert_intermediate_size=32, **EXPERTS)
        return hf.Qwen3_5MoeForCausalLM(hf.Qwen3_5MoeTextConfig(**shape))


class Qwen(QwenMoe):
    """Qwen3.8-27B's layers, inside the vision model that they are published in."""

    mtp_class = "Qwen3_5MTP"
    engine_options = {"language_model_only": True}  # noqa: RUF012

    def whole_model(self):
        vision = dict(
            depth=1,
            hidden_size=32,
            intermediate_size=32,
            num_heads=2,
            out_hidden_size=64,
        )
        config = hf.Qwen3_5Config(text_config=QWEN, vision_config=vision)
        return hf.Qwen3_5ForConditionalGeneration(config)


class MiMo(Family):
    """MiMo-V2's layers: windows with sinks, narrow values, and experts."""

    window = 16
    mtp_class = "MiMoV2MTP"
    mtp_changes = {"layer_types": [SLIDING], "mlp_layer_types": ["dense"]}  # noqa: RUF012
    names = {  # noqa: RUF012
        "token_norm": "model.mtp.layers.0.enorm",
        "hidden_norm": "model.mtp.layers.0.hnorm",
        "join": "model.mtp.layers.0.eh_proj",
        "model.norm": "model.mtp.layers.0.final_layernorm",
        "model.layers.0.post_attention": "model.mtp.layers.0.pre_mlp",
        "model.layers": "model.mtp.layers",
    }

    def whole_model(self):
        shape = dict(
            SHAPE, head_dim=48, v_head_dim=32, num_key_value_heads=1, **EXPERTS
        )
        config = hf.MiMoV2FlashConfig(
            **shape,
            n_routed_experts=4,
            layer_types=[FULL, SLIDING, SLIDING, FULL],
            sliding_window=self.window,
        )
        return hf.MiMoV2FlashForCausalLM(config)

    def served_folder(self):
        """vLLM reads Xiaomi's spelling of the config."""
        xiaomi = dict(
            hybrid_layer_pattern=[0, 1, 1, 0],
            moe_layer_freq=[0, 1, 1, 1],
            layernorm_epsilon=1e-5,
            rope_theta=5e6,
            swa_rope_theta=1e4,
            partial_rotary_factor=0.334,
            swa_num_attention_heads=4,
            swa_num_key_value_heads=2,
            swa_head_dim=48,
            swa_v_head_dim=32,
            sliding_window_size=self.window,
            add_swa_attention_sink_bias=True,
        )
        config = str(shutil.copytree(self.folder, f"{self.folder}-served"))
        tiny.edit(config, xiaomi)
        return config


def deepseek_v3(**changes):
    shape = {key: value for key, value in SHAPE.items() if key != "head_dim"}
    shape |= dict(
        EXPERTS,
        num_key_value_heads=4,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=32,
        qk_rope_head_dim=32,
        v_head_dim=32,
        num_nextn_predict_layers=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**shape | changes))


class DeepSeek(Family):
    """DeepSeek-V3's layers: latent attention and grouped experts."""

    blanks_first_token = True
    mtp_class = "DeepSeekMTP"
    mtp_changes = {"first_k_dense_replace": 0}  # noqa: RUF012
    extra = f"model.layers.{tiny.DEPTH}"
    names = {  # noqa: RUF012
        "token_norm": f"{extra}.enorm",
        "hidden_norm": f"{extra}.hnorm",
        "join": f"{extra}.eh_proj",
        "model.norm": f"{extra}.shared_head.norm",
        "model.layers.0": extra,
    }

    def whole_model(self):
        return deepseek_v3()

    def published(self, tensors):
        return tensors | {
            f"{self.extra}.{name}.weight": tensors[f"{source}.weight"].clone()
            for name, source in (
                ("embed_tokens", "model.embed_tokens"),
                ("shared_head.head", "lm_head"),
            )
        }
