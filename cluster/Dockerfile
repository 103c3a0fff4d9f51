# From the repository's root:  docker build -f cluster/Dockerfile -t distmc .
# PyPI's torch brings CUDA and NCCL with it, so a GPU node needs only its driver.
FROM python:3.14-slim-bookworm

# KubeRay's health probes call wget, and Triton builds its kernel launcher with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY configs /source/configs
COPY distmc /source/distmc
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[s3]" \
    && useradd --create-home --uid 1000 ray

USER 1000
WORKDIR /home/ray
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to search there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NUMBA_CACHE_DIR=/home/ray/.cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0
CMD ["distmc", "doctor"]
