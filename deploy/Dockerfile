# Three images. From the repository's root: docker build --file deploy/Dockerfile --target cpu|cuda|client .
FROM python:3.14-slim AS base
RUN useradd --uid 10001 --create-home zoogate && install -d -o zoogate -m 700 /var/lib/zoogate
ENV PATH=/opt/zoogate/bin:$PATH

FROM base AS source
WORKDIR /src
COPY . .
RUN python -m venv /opt/zoogate

# Black-box attacks, reports and reconciliation, without torch. timm is installed only for its ImageNet class names.
FROM source AS client-build
RUN pip install --no-cache-dir --constraint constraints.txt --requirement deploy/client-requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --no-deps timm .

FROM base AS client
COPY --from=client-build /opt/zoogate /opt/zoogate
USER 10001
WORKDIR /home/zoogate
ENTRYPOINT ["attack-client"]

FROM source AS cuda-build
RUN pip install --no-cache-dir --constraint constraints.txt '.[postgres]'

# With TORCH_INDEX set to PyTorch's index of CPU builds, the image omits several GB of CUDA libraries.
FROM source AS cpu-build
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} '.[postgres]'

FROM base AS server
ENV ZOOGATE_HOME=/var/lib/zoogate
USER 10001
WORKDIR /home/zoogate
EXPOSE 50051 9464
ENTRYPOINT ["model-server"]
CMD ["serve", "--listen=0.0.0.0:50051", "--tls-cert=/run/tls/tls.crt", "--tls-key=/run/tls/tls.key", "--metrics=0.0.0.0:9464", "--log-json"]

# The wheels contain CUDA, cuDNN and cuRAND; the container runtime provides the driver.
FROM server AS cuda
COPY --from=cuda-build /opt/zoogate /opt/zoogate
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility ZOOGATE_DEVICE=cuda

FROM server AS cpu
COPY --from=cpu-build /opt/zoogate /opt/zoogate
ENV ZOOGATE_DEVICE=cpu
