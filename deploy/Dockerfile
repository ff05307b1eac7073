# Serves the archives in model_store/. From the repository's root:
#     docker build --file deploy/Dockerfile --tag pose:1.0 .
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch includes CUDA. For a small image, set this to PyTorch's index of CPU builds.
ARG PIP_EXTRA_INDEX_URL
# "[transformers]" or "[onnx]" if a model needs it. torch.compile also needs g++, above.
# "[onnx]" runs on the CPU only; see docs/gpu.md.
ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md LICENSE config.properties log4j2.xml /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"

COPY --chmod=644 model_store/*.mar /models/
RUN chmod 755 /models && useradd --uid 10001 --home-dir /tmp tensorferry
USER 10001

# GKE mounts nvidia-smi and the driver here. Without them, the models would run on the CPU.
ENV PATH="${PATH}:/usr/local/nvidia/bin" LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 7070 7100-7115
ENTRYPOINT ["tensorferry"]
CMD ["serve", "/models", "--port=7070", "--set=grpc_inference_address=0.0.0.0", "--direct-ports=7100-7115"]
