{{- if not (or (eq .Values.service.type "ClusterIP") .Values.apiKeySecret .Values.service.allowUnauthenticated) }}
{{- fail "this service.type would open the server to anyone. Give apiKeySecret, or service.allowUnauthenticated if that is meant" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "mkml.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "mkml.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: 8080}
