"""Have a target write a broad mix of prompts, then answer them, for train_draft.py.

Each line of the output is {"prompt": token ids, "reply": token ids}. A small target
leaves most of a GPU idle, so run several of these at once with different seeds.
"""

import argparse
import json
import random
import time
from pathlib import Path

from vllm import LLM, SamplingParams

# Openings, separated by bars.
REQUESTS = (
    "Write a|Write a Python function|Write a short story|Write an email|Implement|"
    "Explain|Describe|Imagine you are|Act as|Compare|Give me|List|How do I|Why|Solve|"
    "Find the|Rewrite this|Correct the grammar|Edit the following|Fix this code|Create"
)
QUESTIONS = "Who|Who was|When did|When was|Where is|Where did|What is|How many|Which"
PASSAGES = (
    "Police said|Officials in|A man who|A woman from|The president|Scientists have|"
    "The club|The team's coach|The company announced|WASHINGTON -|LONDON -|On Monday,|"
    "The film|The song|The album|The television series|The city of|The Battle of|"
    "In 19|In 20|Born in|The river|The season|The United States|The first|Dear|I was"
)
FOREIGN = {
    "German": "Die|Der|Das ist|Ich habe|Wir haben|Es gibt|Auch die|Nach dem|Sie sagte",
    "French": "Le gouvernement|Je suis|Nous avons|Il y a|Dans le",
    "Spanish": "El gobierno|Los|En el|Hay muchos|La ciudad de",
}
ON_A_TEXT = [
    "Summarize the text.\n\n{}",
    "Summarize this article: {}",
    "Summary, please: {}",
    "{}\n\nWrite a brief summary.",
    "What are the main points?\n{}",
    "Rewrite this more clearly:\n{}",
    "Fix any mistakes in this text:\n{}",
    "List the names and numbers in this text.\n{}",
]
TRANSLATE = [
    "Translate from {} into English: {}",
    "Translate this {} sentence to English.\n{}",
    "{} to English: {}",
]


def write_prompts(llm, problems, count):
    """About `count` user messages, continued by the target from a few first words."""
    chat = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": "\0"}], tokenize=False
    )
    user_turn = chat.partition("\0")[0]

    def extend(openings, share, tokens, lead=user_turn, **limits):
        starts = random.choices(openings.split("|"), k=int(count * share))
        params = SamplingParams(
            temperature=0.95, top_p=0.97, max_tokens=tokens, **limits
        )
        outputs = llm.generate([lead + s for s in starts], params, use_tqdm=False)
        return [
            (s + o.outputs[0].text).strip()
            for s, o in zip(starts, outputs, strict=True)
        ]

    line = {"stop": ["\n", "?"], "include_stop_str_in_output": True}
    prompts = extend("", 0.15, 100) + extend(REQUESTS, 0.15, 100)
    maths = "|".join(" ".join(p.split()[: len(p.split()) // 2]) for p in problems)
    prompts += extend(maths or "A shop sells|Tom has|A train", 0.16, 70, **line)
    prompts += random.sample(problems, min(len(problems), int(count * 0.07)))
    questions = extend(QUESTIONS, 0.14, 24, **line)
    prompts += [random.choice([q, q.lower(), q.lower().rstrip("?")]) for q in questions]
    for language, openings in FOREIGN.items():
        share = 0.1 if language == "German" else 0.01
        sentences = extend(openings, share, 50, "", stop=["\n", "."], min_tokens=10)
        prompts += [
            random.choice(TRANSLATE).format(language, s + ".") for s in sentences
        ]

    passages = extend(PASSAGES, 0.15, 180, "", repetition_penalty=1.1)
    for _ in range(int(count * 0.13)):
        text = random.choice(["\n", " "]).join(
            random.sample(passages, random.randint(1, 6))
        )
        prompts.append(random.choice(ON_A_TEXT).format(text))
    for question in random.sample(questions, int(count * 0.08)):
        text = "\n".join(random.sample(passages, random.randint(1, 5)))
        prompts.append(
            f"{text}\n{random.choice([question, question.lower().rstrip('?')])}"
        )
    return prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--questions", type=Path, help='JSON lines with a maths "question"'
    )
    parser.add_argument(
        "--minutes", type=float, default=3, help="no round starts later"
    )
    parser.add_argument("--round-size", type=int, default=5000)
    parser.add_argument("--cache-gib", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    lines = args.questions.read_text("utf-8-sig").split("\n") if args.questions else []
    problems = [json.loads(line)["question"] for line in lines if line.strip()]
    llm = LLM(
        args.target,
        seed=args.seed,
        max_model_len=2048,
        max_num_seqs=1024,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=args.cache_gib << 30,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [32, 128, 256, 512, 768, 1024],
        },
    )
    greedy = SamplingParams(temperature=0, max_tokens=256, detokenize=False)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * args.minutes
    while time.monotonic() < deadline:
        prompts = dict.fromkeys(write_prompts(llm, problems, args.round_size))
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        outputs = llm.chat(chats, greedy, use_tqdm=False)
        with args.out.open("a") as file:
            for output in outputs:
                pair = {
                    "prompt": output.prompt_token_ids,
                    "reply": output.outputs[0].token_ids,
                }
                print(json.dumps(pair), file=file)
        print(f"Added {len(outputs)} replies to {args.out}")


if __name__ == "__main__":
    main()
