# The binary and NVRTC. The driver comes from the node, through NVIDIA's container toolkit.
ARG RUST=rust:1-bookworm
ARG BASE=debian:bookworm-slim

FROM ${RUST} AS binary
WORKDIR /source
COPY . .
# The context has no .git.
ARG MKML_COMMIT
RUN cargo build --release --locked --package mkml

FROM ${BASE} AS nvrtc
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
# NVRTC 12 suits every driver from 525 on. The wheel's second copy of the library is not used.
RUN pip install --no-deps --target /wheel nvidia-cuda-nvrtc-cu12==12.9.86 && rm /wheel/nvidia/cuda_nvrtc/lib/*.alt.*

FROM ${BASE}
COPY --from=nvrtc /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=nvrtc /wheel/nvidia/cuda_nvrtc/lib/*.so.* /usr/local/lib/
COPY --from=nvrtc /wheel/*.dist-info/ /usr/local/share/doc/nvrtc/
COPY --from=binary /source/target/release/mkml /usr/local/bin/
COPY LICENSE-* THIRD-PARTY-NOTICES /usr/local/share/doc/mkml/
RUN ldconfig && install --directory --owner 65532 --group 65532 /cache
# GKE mounts the driver in /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV HOME=/cache MKML_CACHE=/cache MKML_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["mkml"]
