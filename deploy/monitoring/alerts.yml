# docs/guides/monitoring.md says what to do about each alert.
#
# Every coordinator reports a node's own levels and totals, so those are taken with max, not sum.

groups:
  - name: kvrelay
    rules:
      - alert: KvrelayCoordinatorDown
        expr: up{job=~"kvrelay.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator at {{ $labels.instance }} cannot be scraped."

      - alert: KvrelayNotServing
        expr: kvrelay_serving == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator at {{ $labels.instance }} has no node that can decode, or is shutting down."

      - alert: KvrelayRequestsFailing
        expr: |
          sum by (job) (rate(kvrelay_requests_total{
            outcome!~"finished|cancelled|bad_request|too_long|too_large|unknown_model|unknown_prefix|duplicate_request|rate_limited"
          }[5m]))
            / sum by (job) (rate(kvrelay_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail, time out or are turned away."

      - alert: KvrelayFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (job, le) (rate(kvrelay_time_to_first_token_seconds_bucket[5m])))
            > max by (job) (kvrelay_time_to_first_token_target_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of first tokens take longer than the target."

      - alert: KvrelayTokensSlow
        expr: |
          histogram_quantile(0.95, sum by (job, le) (rate(kvrelay_inter_token_latency_seconds_bucket[5m])))
            > max by (job) (kvrelay_inter_token_latency_target_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the gaps between tokens are longer than the target."

      - alert: KvrelayPoolShort
        expr: max by (job, stage) (avg_over_time(kvrelay_bottleneck[10m])) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} stage has been the bottleneck for most of 10 minutes."

      - alert: KvrelayPreempting
        expr: max by (job, node) (rate(kvrelay_preemptions_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps preempting requests for lack of KV blocks."

      - alert: KvrelayNodesLost
        expr: max by (job, pool) (increase(kvrelay_node_losses_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.pool }} pool has lost a node that had not drained."

      - alert: KvrelayNodeNotStarting
        expr: max by (job, pool, state) (kvrelay_nodes{state=~"starting|failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.pool }} pool has had a node in the state {{ $labels.state }} for 15 minutes."

      - alert: KvrelayHandOffsFailing
        expr: |
          max by (job, node) (kvrelay_failed_links) > 0
            or sum by (job, node) (increase(kvrelay_recoveries_total{cause="handoff"}[5m])) > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot pull KV, and computes prompts itself."

      - alert: KvrelayCoordinatorBusy
        expr: rate(process_cpu_seconds_total{job=~"kvrelay.*"}[5m]) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator at {{ $labels.instance }} uses {{ $value | humanizePercentage }} of a core."
