{{- if gt (max .Values.replicas .Values.autoscaler.maxReplicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mkml.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mkml.selector" . | nindent 6 }}
  maxUnavailable: 1
  # A pod that crashes must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
