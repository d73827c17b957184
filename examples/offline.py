"""Speculative decoding with the offline API. Nothing here is specific to vllm-burst,
except that the draft comes in its wheel."""

from vllm import LLM, SamplingParams
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS, SHIPPED_TARGET

if __name__ == "__main__":
    llm = LLM(
        SHIPPED_TARGET,
        speculative_config={
            "method": "dflash",
            "model": str(SHIPPED_DRAFTS["dflash"]),
            "num_speculative_tokens": 7,
        },
    )
    question = {"role": "user", "content": "What is the capital of France?"}
    [output] = llm.chat([question], SamplingParams(temperature=0, max_tokens=48))
    print(output.outputs[0].text)
