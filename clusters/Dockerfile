# From the repository's root: docker build -f clusters/Dockerfile -t raynas .
# PyPI's torch brings its own CUDA libraries, so the one image serves CPU and GPU nodes.
FROM python:3.11-slim

# KubeRay's health checks use wget, and the cloud launchers use rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY README.md pyproject.toml setup.cfg /src/
COPY raynas /src/raynas
# Ray's default extra holds the job server, through which KubeRay submits a RayJob.
RUN pip install --no-cache-dir '/src[s3]' 'ray[default]==2.61.0'

ENV RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
