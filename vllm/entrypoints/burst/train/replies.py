"""Fills the logs with the target's replies, for as long as the time allows."""

import random
import time
from collections.abc import Iterable, Iterator
from itertools import count, product, takewhile

from tqdm import tqdm

from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.train.answering import Answer, Answerer
from vllm.entrypoints.burst.train.own_prompts import write_prompts
from vllm.entrypoints.burst.train.prompts import Prompts, key_of
from vllm.entrypoints.burst.train.reply_log import Reply, ReplyLog

Numbered = Iterable[tuple[int, ChatRequest]]

# A request that samples is answered again while there is time, up to this many times.
MAX_REPLIES_A_PROMPT = 8
BY_THE_CLOCK = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


def write_validation(answerer: Answerer, prompts: Prompts, log: ReplyLog) -> None:
    waiting = [x for x in enumerate(prompts.validation) if x[0] not in log.answered]
    answers = answerer.answer(waiting)
    for answer in tqdm(answers, "Validation replies", len(waiting), leave=False):
        log.add(answer.number, 0, _reply(answer))
    refuse_empty(log, "validation")


def write_replies(
    answerer: Answerer, prompts: Prompts, log: ReplyLog, seconds: float
) -> None:
    """Requests that are under way at the deadline finish, so that long ones count."""
    began = time.monotonic() - log.seconds

    def has_room(_: object = None) -> bool:
        in_time = time.monotonic() - began < seconds
        return not log.is_full and (in_time or len(log) == 0)

    rounds = (_from_file if answerer.job.data else _from_target)(answerer, prompts, log)
    done = min(log.seconds, seconds)
    with tqdm(
        desc="Replies", total=seconds, initial=done, bar_format=BY_THE_CLOCK
    ) as bar:
        for requests in rounds:
            for answer in answerer.answer(takewhile(has_room, requests)):
                log.add(answer.number, time.monotonic() - began, _reply(answer))
                bar.set_postfix_str(f"{log.num_anchors:,} tokens", refresh=False)
                bar.update(min(log.seconds, seconds) - bar.n)
            refuse_empty(log, "training")
            if not has_room():
                break


def _from_file(
    answerer: Answerer, prompts: Prompts, log: ReplyLog
) -> Iterator[Numbered]:
    """All requests are in one round, so that the engine stays full."""
    repeats = product(range(MAX_REPLIES_A_PROMPT), prompts.training)
    yield (
        (number, request)
        for number, (repeat, request) in enumerate(repeats)
        if number not in log.answered and (repeat == 0 or answerer.is_sampled(request))
    )


def _from_target(
    answerer: Answerer, prompts: Prompts, log: ReplyLog
) -> Iterator[Numbered]:
    """Yield a round of requests at a time, since writing them needs an idle engine."""
    yield (x for x in enumerate(prompts.training) if x[0] not in log.answered)
    seen = {*map(key_of, prompts.held_out + prompts.validation + prompts.training)}
    numbers = count(max(log.answered) + len(prompts.training))
    while True:
        rng = random.Random(f"{answerer.llm.model_config.seed} {next(numbers)}")
        written = write_prompts(answerer.llm, 4 * max(answerer.concurrency, 8), rng)
        new = {key: each for each in written if (key := key_of(each)) not in seen}
        if not new:
            return
        seen.update(new)
        yield zip(numbers, new.values(), strict=False)


def _reply(answer: Answer) -> Reply:
    params, tokens = answer.params, list(answer.output.token_ids)
    changes_logits = (
        params.structured_outputs
        or params.logit_bias
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
    )
    if changes_logits:
        return Reply(answer.prompt, tokens)
    return Reply(answer.prompt, tokens, params.temperature, params.top_k, params.top_p)


def refuse_empty(log: ReplyLog, purpose: str) -> None:
    if len(log) == 0:
        raise ValueError(
            f"No {purpose} prompt got a reply of two tokens or more, so there is "
            "nothing to draft. Check --max-tokens and --max-model-len."
        )
