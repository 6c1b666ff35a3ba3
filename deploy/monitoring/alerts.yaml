# Prometheus rules, by job. docs/monitoring.md says what to do about each.
groups:
  - name: mkml
    rules:
      - alert: MkmlDeviceFailed
        # The liveness probe restarts the pod, so the alert must outlast the sample.
        expr: min_over_time(mkml_alive[10m]) == 0
        labels: {severity: critical}
        annotations:
          summary: The device of {{ $labels.instance }} failed or hung, or its reward model stopped.

      - alert: MkmlServerIsDown
        # A server exits if its card is dead at the start, and then exports nothing.
        expr: avg_over_time(up[10m]) < 0.5 and on (job) last_over_time(mkml_build_info[1d])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} is down, or keeps restarting.'

      - alert: MkmlOverLatencyTarget
        expr: sum by (job) (rate(mkml_request_seconds_sum[5m])) / sum by (job) (rate(mkml_request_seconds_count[5m])) > 3.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The mean latency of {{ $labels.job }} is over 3.7 s.

      - alert: MkmlQueueIsLong
        expr: avg_over_time(mkml_requests_waiting[5m]) > 16
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 16 requests wait on {{ $labels.instance }}.

      - alert: MkmlCacheHitsFell
        # Against yesterday, since the usual share depends on the traffic.
        expr: |
          sum by (job) (rate(mkml_cached_prompt_tokens_total[30m])) / sum by (job) (rate(mkml_prompt_tokens_total[30m]))
          < 0.5 * sum by (job) (rate(mkml_cached_prompt_tokens_total[1d] offset 1h))
            / sum by (job) (rate(mkml_prompt_tokens_total[1d] offset 1h))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cached share of the prompts of {{ $labels.job }} has halved.

      - alert: MkmlRankingIsBehind
        expr: avg_over_time(mkml_ranking_backlog[5m]) > 8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 8 requests wait for the reward model on {{ $labels.instance }}.

      - alert: MkmlDraftsAreRejected
        expr: |
          sum by (job) (rate(vllm:spec_decode_num_accepted_tokens_total[30m]))
          / sum by (job) (rate(vllm:spec_decode_num_draft_tokens_total[30m])) < 0.15
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Under 15% of the drafted tokens of {{ $labels.job }} are accepted.

      - alert: MkmlVotesAreFailing
        # A series begins at its first failure, which increase() cannot see.
        expr: |
          sum by (job) (
            increase(mkml_requests_total{route="/vote", status=~"5.."}[10m]) > 0
            or mkml_requests_total{route="/vote", status=~"5.."} unless mkml_requests_total offset 10m
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.job }} cannot write votes to its store.'
