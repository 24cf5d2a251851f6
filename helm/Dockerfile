# From the root of the repository:
#   docker build --file helm/Dockerfile --tag dask-devbuf:0.1.0 .

# Clients need the same minor version of Python as the cluster.
ARG PYTHON_VERSION=3.12
FROM python:${PYTHON_VERSION}-slim-bookworm

# cu12 for drivers below 580, and for V100; monitoring alone for a cluster without GPUs.
# The CUDA libraries come as wheels and the node supplies the driver, so no CUDA base image is needed.
ARG EXTRAS=cu13,monitoring
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/helm/constraints.txt "/source[${EXTRAS}]" \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp dask

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 10001:10001
WORKDIR /tmp
CMD ["dask", "devbuf", "doctor"]
