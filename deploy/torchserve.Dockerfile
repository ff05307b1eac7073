# Serves the archives in model_store/ on TorchServe's own image, with its Python 3.9 and torch 2.4.
# It has Java, for the archives and settings that need TorchServe. From the repository's root:
#     docker build --file deploy/torchserve.Dockerfile --tag pose:1.0 .
ARG BASE=pytorch/torchserve:0.12.0-cpu
FROM ${BASE}

# "[transformers]" or "[onnx]" if a model needs it.
ARG EXTRAS=""
# The image runs as model-server, who owns its environment. pip keeps the torch that is there,
# and the image's other packages were installed beside NumPy 1.
COPY --chown=model-server pyproject.toml README.md LICENSE config.properties log4j2.xml /source/
COPY --chown=model-server src /source/src
RUN pip install --no-cache-dir "/source${EXTRAS}" "numpy<2"

COPY --chown=model-server model_store/*.mar /home/model-server/model-store/

EXPOSE 7070
# The image's own entrypoint turns keys off, and opens the management ports to the network.
ENTRYPOINT ["tensorferry"]
CMD ["serve", "/home/model-server/model-store", "--host=0.0.0.0", "--port=7070"]
