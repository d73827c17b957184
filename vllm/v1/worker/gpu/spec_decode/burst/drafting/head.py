"""The draft's head: it turns hidden states into scores, in full or as a shortlist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from vllm.model_executor.drafters.head import ShortlistHead
from vllm.model_executor.layers.logits_processor import LogitsProcessor


class DraftHead:
    """Builds the shortlist head where it can, and keeps it current across reloads."""

    def __init__(self, vocab_size: int):
        self.vocab_size = vocab_size
        self.shortlist: ShortlistHead | None = None
        self.why_full: str | None = None
        self.is_stale = False

    def describe(self) -> str:
        if self.shortlist:
            return "shortlist"
        return f"full, since {self.why_full}" if self.why_full else "full"

    def build(
        self,
        model: nn.Module,
        full: LogitsProcessor,
        layers: Sequence[nn.Module],
        size: int,
    ) -> None:
        head = ShortlistHead(full, self.vocab_size, size)
        self.why_full = next(filter(None, map(head.why_not, layers)), None)
        if self.why_full:
            return
        head.serve(layers)
        self.shortlist = head
        # vLLM calls the first for the draft's weights, and the second for the target's.
        for name in ("load_weights", "refresh_derived_weights"):
            reload = getattr(model, name, lambda: None)
            setattr(model, name, partial(self._mark_stale, reload))

    def replace_logits_processors(self, model: nn.Module, size: int) -> None:
        """Have one of vLLM's own models give a `Shortlist` where it gave logits."""
        modules = dict(model.named_modules(remove_duplicate=False))
        endings = "lm_head", "shared_head.head"
        layers = {layer for path, layer in modules.items() if path.endswith(endings)}
        full = {
            path: m for path, m in modules.items() if isinstance(m, LogitsProcessor)
        }
        if full and layers:
            self.build(model, next(iter(full.values())), list(layers), size)
        if self.shortlist:
            for path in full:
                model.set_submodule(path, self.shortlist)

    def refresh(self) -> None:
        if self.is_stale and self.shortlist:
            self.shortlist.refresh()
            self.is_stale = False

    def _mark_stale(self, reload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A reload may go on after this returns, so `refresh` waits for a step."""
        self.is_stale = True
        return reload(*args, **kwargs)
