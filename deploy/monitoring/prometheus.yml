# prometheus --config.file deploy/monitoring/prometheus.yml
#
# Scrape every coordinator. Nodes have no metrics port: coordinators report for them.

global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  # Give each cluster a job of its own, whose name starts with "kvrelay". The alerts group by job.
  - job_name: kvrelay
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # With --admin-key, --api-key, or a --host other than loopback:
    # authorization:
    #   credentials_file: /etc/prometheus/kvrelay-admin-key
    # With --tls-dir:
    # scheme: https
    # tls_config:
    #   ca_file: /etc/prometheus/kvrelay-ca.pem
