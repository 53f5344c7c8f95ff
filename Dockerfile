# A CUDA 13 image with one engine; the two pin different builds of torch.
#
#   docker build -t rlhf .
#   docker build -t rlhf:sglang --build-arg ENGINE=sglang .
#   docker run --gpus all --shm-size 16g -v "$PWD:/workspace" rlhf python -m rlhf.train
#
# This file is unbuilt: no image has been made from it, and it has not run on a real cluster.
# ENGINE=sglang also needs an index with the kernel packages that SGLang pins, which is unverified;
# see SGLang's install guide.

# DeepSpeed and the engines compile kernels at run time, so the image needs nvcc.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# KubeRay's health probes call wget; NCCL needs the verbs libraries for InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ibverbs-providers libnuma1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

ARG ENGINE=vllm
ARG EXTRAS=hub,lora,math,tensorboard
COPY . /opt/rlhf
# pip only warns about an extra that does not exist; `pip show` fails.
RUN pip install --no-cache-dir "/opt/rlhf[${ENGINE},${EXTRAS}]" \
    && pip show "${ENGINE}"
# Or each new container downloads and compiles these at its start. `vllm download-kernels` runs
# the same command, but vLLM's command line looks for a GPU, which a build does not have.
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels

WORKDIR /workspace
CMD ["python", "-m", "rlhf.doctor"]
