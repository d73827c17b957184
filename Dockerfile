# vLLM's official image with vllm-burst added. It takes the same arguments:
#   docker build --tag vllm-burst .
#   docker run --gpus all --ipc host --publish 8000:8000 vllm-burst \
#       TARGET --speculative-config '{"method": "dflash", "model": "DRAFT"}'
# The tag must be the release of vLLM that pyproject.toml names.
FROM vllm/vllm-openai:v0.36.0

COPY . /tmp/vllm-burst
# setup.py builds the CUDA kernels if it finds CMake beside the image's nvcc.
RUN uv pip install --system --no-cache cmake \
    && uv pip install --system --no-cache /tmp/vllm-burst \
    && rm -r /tmp/vllm-burst
