# Serves the flywheel folder or the checkpoint at an InferenceService's storageUri, with modelFormat mkml.
# Replace the image with your own build. tests/test_chart.py holds the container to the one that `mkml submit` makes.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: mkml
spec:
  supportedModelFormats:
    - {name: mkml, autoSelect: true}
  protocolVersions: [v1]
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
  containers:
    - name: kserve-container
      image: mkml:0.2.0
      command: [mkml]
      args: [serve, /mnt/models, --host, 0.0.0.0, --port, "8080", "--served-model-name={{.Name}}"]
      env:
        - {name: HOME, value: /cache}
        - {name: MKML_CACHE, value: /cache}
        - {name: MKML_DEVICE, value: cuda}
        - {name: MKML_LOG_FORMAT, value: json}
        - {name: TMPDIR, value: /cache}
      ports:
        - {name: http, containerPort: 8080, protocol: TCP}
      resources:
        requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
        limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
      startupProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
      readinessProbe: {httpGet: {path: /health, port: 8080}, periodSeconds: 5, timeoutSeconds: 2, failureThreshold: 2}
      livenessProbe: {httpGet: {path: /health/live, port: 8080}, periodSeconds: 10, timeoutSeconds: 2, failureThreshold: 3}
      lifecycle: {preStop: {sleep: {seconds: 5}}}
      # A runtime has no security context for the pod, so the container has all of it.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: cache, mountPath: /cache}
  volumes:
    - {name: cache, emptyDir: {}}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
