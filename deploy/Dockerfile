# From the repository's root: docker build -f deploy/Dockerfile -t kvrelay:0.1.0 .
FROM python:3.12-slim

# Triton compiles its launchers with gcc. KubeRay's hooks and probes use pgrep and wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev procps wget \
    && rm -rf /var/lib/apt/lists/*

# The large packages have a layer of their own, which a change to the source leaves alone.
ARG TORCH=torch==2.13.0
ARG RAY=ray[default]==2.61.0
RUN pip install --no-cache-dir "$TORCH" "$RAY"

COPY . /usr/src/kvrelay
RUN pip install --no-cache-dir "/usr/src/kvrelay[ray,otel]" \
    && useradd --create-home --uid 1000 kvrelay \
    && install -d -o kvrelay /models

USER 1000
WORKDIR /home/kvrelay
ENV HF_HOME=/models
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["--help"]
