# The daemon itself, from the package that `make deb` builds. The context is dist/.
ARG BASE=debian:13-slim
FROM ${BASE}

COPY gpu-watchdogd_*.deb /tmp/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends /tmp/gpu-watchdogd_*_"$(dpkg --print-architecture)".deb \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/*

# NVIDIA's container runtime then adds NVML and libcuda, and reserves no GPU.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# As in the systemd unit, which says why.
ENV GLIBC_TUNABLES=glibc.malloc.tcache_count=0
ENTRYPOINT ["gpu-watchdogd"]
CMD ["run"]
