"""Stream an answer from the server that examples/serve.sh starts."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()

client = OpenAI(base_url=args.url, api_key="unused")
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": args.prompt}],
    temperature=0,
    max_tokens=128,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
