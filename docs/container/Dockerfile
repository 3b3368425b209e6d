ARG BASE=vllm/vllm-openai:latest
FROM ${BASE}

# "worker_shim" is the shim alone. "." adds the gpu-watchdogd command, for `exec` and `reap`.
ARG PACKAGE=worker_shim
RUN --mount=type=bind,target=/src,rw python3 -m pip install --no-cache-dir /src/${PACKAGE}
