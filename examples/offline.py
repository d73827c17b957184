"""Speculative decoding with vLLM's offline API, and a draft that comes in the wheel.

After `make demo`, run: .venv/bin/python examples/offline.py
"""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        speculative_config={"method": "dflash", "model": "burst:dflash"},
    )
    question = {"role": "user", "content": "What is the capital of France?"}
    [output] = llm.chat([question], SamplingParams(temperature=0, max_tokens=48))
    print(output.outputs[0].text)
