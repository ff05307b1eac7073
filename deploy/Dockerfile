# Serves the .mar archives in model_store/. From the repository's root:
#     docker build --file deploy/Dockerfile --tag pose:1.0 .
#     docker run --publish 7070:7070 --env TENSORFERRY_KEY pose:1.0
# With --target sagemaker or --target vertex, it serves the model that the platform brings.
FROM python:3.11-slim-bookworm AS packages

# PyPI's torch includes CUDA. For a small image, set this to PyTorch's index of CPU builds.
ARG PIP_EXTRA_INDEX_URL
# "[transformers]" or "[onnx]" if a model needs it. torch.compile also needs g++ installed.
# "[onnx]" runs on the CPU only; see docs/gpu.md.
ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md LICENSE config.properties log4j2.xml /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"
RUN useradd --uid 10001 --home-dir /tmp tensorferry

# GKE mounts the NVIDIA driver here. Without it, the models would run on the CPU.
ENV PATH="${PATH}:/usr/local/nvidia/bin" LD_LIBRARY_PATH=/usr/local/nvidia/lib64


# SageMaker expects root. These two take no key, so run them only on their platforms.
FROM packages AS sagemaker
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
# SageMaker passes the argument "serve", which the shell takes as its own name.
ENTRYPOINT ["sh", "-c", "exec tensorferry serve --cloud=sagemaker \"$@\""]
CMD ["serve"]


FROM packages AS vertex
RUN pip install --no-cache-dir --constraint /source/constraints.txt google-cloud-storage
USER 10001
EXPOSE 8080
ENTRYPOINT ["tensorferry", "serve", "--cloud=vertex"]


FROM packages
COPY --chmod=644 model_store/*.mar /models/
RUN chmod 755 /models
USER 10001
EXPOSE 7070
HEALTHCHECK --start-period=10m CMD ["tensorferry", "health"]
ENTRYPOINT ["tensorferry"]
CMD ["serve", "/models", "--host=0.0.0.0", "--port=7070"]
