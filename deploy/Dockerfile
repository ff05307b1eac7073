# Serves the archives in model_store/. From the repository's root:
#     docker build --file deploy/Dockerfile --tag pose:1.0 .
#     docker run --publish 7070:7070 --env TENSORFERRY_KEY pose:1.0
FROM python:3.11-slim-bookworm

# PyPI's torch includes CUDA. For a small image, set this to PyTorch's index of CPU builds.
ARG PIP_EXTRA_INDEX_URL
# "[transformers]" or "[onnx]" if a model needs it. torch.compile also needs g++ installed.
# "[onnx]" runs on the CPU only; see docs/gpu.md.
ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md LICENSE config.properties log4j2.xml /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"

COPY --chmod=644 model_store/*.mar /models/
RUN chmod 755 /models && useradd --uid 10001 --home-dir /tmp tensorferry
USER 10001

# GKE mounts the NVIDIA driver here. Without it, the models would run on the CPU.
ENV PATH="${PATH}:/usr/local/nvidia/bin" LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 7070
HEALTHCHECK --start-period=10m CMD ["tensorferry", "health"]
ENTRYPOINT ["tensorferry"]
CMD ["serve", "/models", "--host=0.0.0.0", "--port=7070"]
