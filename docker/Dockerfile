# From the project's root:
#   docker build -f docker/Dockerfile -t gatherlib .
#   docker build -f docker/Dockerfile -t gatherlib --build-arg COMPUTE=cu130 .
FROM python:3.12-slim

# torch's CUDA builds bring their own CUDA and NCCL, so one base image serves both.
ARG COMPUTE=cpu
ARG TORCH_VERSION=2.13.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" \
    --index-url "https://download.pytorch.org/whl/${COMPUTE}"

WORKDIR /opt/gatherlib
COPY pyproject.toml README.md ./
COPY gatherlib gatherlib
COPY launch launch
COPY examples examples
RUN pip install --no-cache-dir ".[examples]" && useradd --create-home --uid 1000 evaluator

USER 1000
CMD ["launch/torchrun.sh", "-m", "gatherlib", "check"]
