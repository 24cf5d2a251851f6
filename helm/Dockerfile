# From the root of the repository:
#   docker build --file helm/Dockerfile --tag dask-devbuf:0.1.0 .

# Clients need the same minor version of Python as the cluster.
ARG PYTHON_VERSION=3.12
FROM python:${PYTHON_VERSION}-slim

# cu12 for CUDA 12 drivers; monitoring alone for a cluster without GPUs. The CUDA libraries come
# as wheels and the node supplies the driver, so no CUDA base image is needed.
ARG EXTRAS=cu13,monitoring
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp dask

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
CMD ["dask", "devbuf", "doctor"]
