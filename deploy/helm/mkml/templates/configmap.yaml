apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mkml.metadata" . | nindent 2 }}
data:
  submission.json: {{ include "mkml.submission" . | quote }}
