# For `promtool test rules`. Each alert fires for the job "bad" alone, and only at the second of two times.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'mkml_alive{job="good", instance="a"}', values: 1+0x20}
      - {series: 'mkml_alive{job="bad", instance="b"}', values: 1 1 0 1+0x17}
    alert_rule_test:
      - {alertname: MkmlDeviceFailed, eval_time: 1m}
      - alertname: MkmlDeviceFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: bad, instance: b, severity: critical}
            exp_annotations: {summary: "The device of b failed or hung, or its reward model stopped."}

  - interval: 1m
    input_series:
      - {series: 'mkml_build_info{job="good", instance="a"}', values: 1+0x30}
      - {series: 'mkml_build_info{job="bad", instance="b"}', values: 1 1 1}
      - {series: 'up{job="good", instance="a"}', values: 1 1 0 0 1+0x26}
      - {series: 'up{job="bad", instance="b"}', values: 1 1 1 0+0x8 1 0+0x8 1 0+0x8}
      - {series: 'up{job="another program", instance="c"}', values: 0+0x30}
    alert_rule_test:
      - {alertname: MkmlServerIsDown, eval_time: 10m}
      - alertname: MkmlServerIsDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: bad, instance: b, severity: critical}
            exp_annotations: {summary: "b is down, or keeps restarting."}

  - interval: 1m
    input_series:
      - {series: 'mkml_request_seconds_count{job="good", instance="a"}', values: 0+10x20}
      - {series: 'mkml_request_seconds_count{job="bad", instance="b"}', values: 0+10x20}
      - {series: 'mkml_request_seconds_sum{job="good", instance="a"}', values: 0+36x20}
      - {series: 'mkml_request_seconds_sum{job="bad", instance="b"}', values: 0+38x20}
    alert_rule_test:
      - {alertname: MkmlOverLatencyTarget, eval_time: 5m}
      - alertname: MkmlOverLatencyTarget
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: The mean latency of bad is over 3.7 s.}

  - interval: 1m
    input_series:
      - {series: 'mkml_requests_waiting{job="good", instance="a"}', values: 0 0 60 0+0x17}
      - {series: 'mkml_requests_waiting{job="bad", instance="b"}', values: 20+0x20}
    alert_rule_test:
      - {alertname: MkmlQueueIsLong, eval_time: 3m}
      - alertname: MkmlQueueIsLong
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: bad, instance: b, severity: warning}
            exp_annotations: {summary: Over 16 requests wait on b.}

  - interval: 1m
    input_series:
      - {series: 'mkml_prompt_tokens_total{job="good", instance="a"}', values: 0+100x300}
      - {series: 'mkml_prompt_tokens_total{job="bad", instance="b"}', values: 0+100x300}
      - {series: 'mkml_cached_prompt_tokens_total{job="good", instance="a"}', values: 0+10x300}
      - {series: 'mkml_cached_prompt_tokens_total{job="bad", instance="b"}', values: 0+70x240 16820+20x59}
    alert_rule_test:
      - {alertname: MkmlCacheHitsFell, eval_time: 240m}
      - alertname: MkmlCacheHitsFell
        eval_time: 290m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: The cached share of the prompts of bad has halved.}

  - interval: 1m
    input_series:
      - {series: 'mkml_ranking_backlog{job="good", instance="a"}', values: 2+0x20}
      - {series: 'mkml_ranking_backlog{job="bad", instance="b"}', values: 9+0x20}
    alert_rule_test:
      - {alertname: MkmlRankingIsBehind, eval_time: 3m}
      - alertname: MkmlRankingIsBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: bad, instance: b, severity: warning}
            exp_annotations: {summary: Over 8 requests wait for the reward model on b.}

  - interval: 1m
    input_series:
      - {series: 'vllm:spec_decode_num_draft_tokens_total{job="good", instance="a"}', values: 0+0x60}
      - {series: 'vllm:spec_decode_num_draft_tokens_total{job="bad", instance="b"}', values: 0+100x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="good", instance="a"}', values: 0+0x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="bad", instance="b"}', values: 0+10x60}
    alert_rule_test:
      - {alertname: MkmlDraftsAreRejected, eval_time: 20m}
      - alertname: MkmlDraftsAreRejected
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: bad, severity: info}
            exp_annotations: {summary: Under 15% of the drafted tokens of bad are accepted.}

  - interval: 1m
    input_series:
      - {series: 'mkml_requests_total{job="good", instance="a", route="/vote", status="503"}', values: 3+0x40}
      - {series: 'mkml_requests_total{job="bad", instance="b", route="/vote", status="503"}', values: _x20 1+0x20}
    alert_rule_test:
      - {alertname: MkmlVotesAreFailing, eval_time: 15m}
      - alertname: MkmlVotesAreFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations: {summary: bad cannot write votes to its store.}
