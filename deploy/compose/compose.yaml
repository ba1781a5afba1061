# A cluster on one host, with Prometheus and Grafana.
#   export KVRELAY_CLUSTER_TOKEN=$(openssl rand -hex 32) KVRELAY_ADMIN_KEY=$(openssl rand -hex 32)
#   docker compose -f deploy/compose/compose.yaml up --build
name: kvrelay

services:
  kvrelay:
    image: kvrelay:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [serve, --config, /etc/kvrelay/cluster.yaml, --host, 0.0.0.0]
    environment:
      KVRELAY_CLUSTER_TOKEN: ${KVRELAY_CLUSTER_TOKEN:?set it to a secret}
      KVRELAY_ADMIN_KEY: ${KVRELAY_ADMIN_KEY:?set it to a secret}
      KVRELAY_API_KEY:  # passed on only if it is set, since an empty one is an error
      HF_TOKEN:
    volumes:
      - ../clusters/laptop.yaml:/etc/kvrelay/cluster.yaml:ro
      - models:/models
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    # For GPUs, mount eight-gpus.yaml above, and add:
    # gpus: all
    shm_size: 4gb  # CPU nodes keep their KV there
    init: true
    restart: unless-stopped
    stop_grace_period: 150s  # longer than drain_seconds
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 10m

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
    secrets: [admin_key]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/kvrelay.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/kvrelay.yml:ro
      - ../monitoring/grafana-dashboard.json:/etc/grafana/dashboards/kvrelay.json:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  admin_key:
    environment: KVRELAY_ADMIN_KEY

volumes:
  models:
