# Serves model_store/*.mar on TorchServe's own image, with its Python 3.9 and torch 2.4.
# It has Java, for the archives and settings that need TorchServe. From the repository's root:
#     docker build --file deploy/torchserve.Dockerfile --tag pose:1.0 .
ARG BASE=pytorch/torchserve:0.12.0-cpu
FROM ${BASE}

USER root
# TorchServe ends a worker by running `kill`, which is in procps.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps \
    && rm -rf /var/lib/apt/lists/*

# "[transformers]" or "[onnx]" if a model needs it.
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE config.properties log4j2.xml /source/
COPY src /source/src
# pip keeps the torch that is there, and the image's other packages were installed beside NumPy 1.
RUN pip install --no-cache-dir "/source${EXTRAS}" "numpy<2"

COPY --chmod=644 model_store/*.mar /models/
RUN chmod 755 /models && useradd --uid 10001 --home-dir /tmp tensorferry
# A number, as Kubernetes cannot tell from a name that the user is not root.
USER 10001
# The image's own two are in the home of its user.
WORKDIR /
ENV TEMP=/tmp

EXPOSE 7070
# The image's own entrypoint turns keys off, and opens the management ports to the network.
ENTRYPOINT ["tensorferry"]
CMD ["serve", "/models", "--host=0.0.0.0", "--port=7070"]
