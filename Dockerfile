# seqfuse with PyTorch. The image needs no CUDA toolkit to run: docker run --gpus all IMAGE seqfuse doctor
# This file has never been built.
FROM mambaorg/micromamba:debian12-slim AS build
USER root
RUN apt-get update -qq && apt-get install -qq --yes --no-install-recommends ca-certificates python3
WORKDIR /seqfuse
COPY . .
RUN scripts/build-wheel.sh linux-x86_64

FROM python:3.12-slim
RUN --mount=from=build,source=/seqfuse/dist,target=/dist pip install --no-cache-dir "$(echo /dist/*.whl)[torch]"
CMD ["seqfuse", "doctor"]
