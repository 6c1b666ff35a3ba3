{{- /* tests/test_chart.py holds this pod equal to the one that `mkml submit` makes. */}}
{{- $hasGpu := ne .Values.device "cpu" }}
{{- $resources := dict "cpu" .Values.cpus "memory" .Values.memory }}
{{- $tolerations := .Values.tolerations }}
{{- if $hasGpu }}
{{- $_ := set $resources "nvidia.com/gpu" 1 }}
{{- $tolerations = prepend $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with .Values.disk }}
{{- $_ := set $resources "ephemeral-storage" . }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mkml.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaler.maxReplicas }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.noSurge }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "mkml.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mkml.selector" . | nindent 8 }}
        # A server reads its submission once, so a change must replace the pods.
        mkml-revision: {{ include "mkml.submission" . | sha256sum | trunc 10 | quote }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mkml
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          command: [mkml]
          args:
            - serve
            {{- with .Values.model }}
            - {{ include "mkml.literal" . }}
            {{- end }}
            - --submission
            - /etc/mkml/submission.json
            - --host
            - 0.0.0.0
            - --port
            - "8080"
            {{- if .Values.maxLoras }}
            - {{ printf "--lora-store=%s/fine-tunes" (include "mkml.folder" .) | include "mkml.literal" }}
            - --max-loras={{ .Values.maxLoras }}
            - --max-lora-rank={{ .Values.maxLoraRank }}
            {{- end }}
          env:
            {{- include "mkml.env" . | trim | nindent 12 }}
          {{- with append .Values.secrets .Values.apiKeySecret | compact | uniq }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          resources:
            requests: {{ toJson $resources }}
            limits: {{ toJson $resources }}
          startupProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, timeoutSeconds: 2, failureThreshold: 2}
          livenessProbe: {httpGet: {path: /health/live, port: 8080}, periodSeconds: 10, timeoutSeconds: 2, failureThreshold: 3}
          # Requests keep coming until every proxy has heard that the pod is going.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: submission, mountPath: /etc/mkml, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: submission, configMap: {name: {{ quote .Release.Name }}}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "mkml.selector" . | nindent 14 }}
      {{- with $tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.runtimeClass }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.serviceAccount }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecret }}
      imagePullSecrets: [{name: {{ quote . }}}]
      {{- end }}
