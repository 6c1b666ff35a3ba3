{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "mkml.metadata" . | fromYaml }}
  {{- mergeOverwrite $metadata (dict "labels" .Values.podMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mkml.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # A pod whose card has failed is restarted within 30 s, and must be seen before that.
    - {port: http, path: /metrics, interval: 15s}
{{- end }}
