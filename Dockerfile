# docker build -t megalith .
# This image is for the CPU. docs/installing.md has the arguments for one with CUDA.
ARG BUILD_IMAGE=debian:12
ARG RUN_IMAGE=debian:12

FROM ${BUILD_IMAGE} AS build
COPY . /source
RUN /source/scripts/package deb

FROM ${RUN_IMAGE}
RUN --mount=from=build,source=/source/build/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends bubblewrap /packages/*.deb \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /work
ENTRYPOINT ["megalith"]
CMD ["--help"]
