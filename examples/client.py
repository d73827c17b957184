"""Stream an answer from the server that `make serve` starts.

Run: .venv/bin/python examples/client.py "Why is the sky blue?"
"""

import argparse

from openai import APIConnectionError, OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()

client = OpenAI(base_url=args.url, api_key="unused")
try:
    model = client.models.list().data[0].id
except APIConnectionError:
    parser.exit(1, f"No server answers at {args.url}. Start one with `make serve`.\n")
for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": args.prompt}],
    temperature=0,
    max_tokens=128,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
