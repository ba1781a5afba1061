# ../monitoring/prometheus.yml, with the address and the key that the cluster has under Compose.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvrelay
    static_configs:
      - targets: ["kvrelay:8000"]
    authorization:
      credentials_file: /run/secrets/admin_key
