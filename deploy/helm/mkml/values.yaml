# Build the image from the Dockerfile, and push it where the nodes can pull from. The tag is the chart's appVersion by default.
image:
  repository: mkml
  tag: ""
imagePullSecret: ""

# A submission: its keys here, or its file by --set-file submission=FILE.
submission: {}
# The s3:// prefix that `mkml quantize --out` wrote. Without it, each pod quantizes the submission's model_repo as it starts.
model: ""

# s3://BUCKET/PREFIX, as mkml's --store. The pods follow the fine-tunes and names under PREFIX/RELEASE, and keep votes there.
store: ""
# Fine-tunes on the device at once. Above 0, it needs the store.
maxLoras: 0
maxLoraRank: 64

# A Secret that has MKML_API_KEY. A pod does not start without that key.
apiKeySecret: ""
# Secrets whose keys become variables, such as AWS_SECRET_ACCESS_KEY and HF_TOKEN.
secrets: []
# For credentials that come from a role.
serviceAccount: ""
# Other variables, such as AWS_REGION, or flags of `mkml serve`, such as MKML_MAX_NUM_SEQS.
env: {}

# With cpu, a pod asks for no GPU.
device: cuda
cpus: 4
# Add any MKML_HOST_CACHE_SIZE to this.
memory: 16Gi
# Ephemeral storage to reserve, such as 40Gi.
disk: ""
# Such as {nvidia.com/gpu.product: NVIDIA-L40S}.
nodeSelector: {}
# The taint nvidia.com/gpu is always tolerated.
tolerations: []
runtimeClass: ""
# How long a pod may take to be ready.
startupSeconds: 1800

# Pods, or with an autoscaler the fewest.
replicas: 1
# Stop a pod before its successor starts, so that an update needs no spare GPU.
noSurge: false
autoscaler:
  # Above 0, it needs vllm:num_requests_running as a custom metric.
  maxReplicas: 0
  # Running requests for each pod.
  target: 8

service:
  type: ClusterIP
  # Any other type needs apiKeySecret, unless this says that no key is meant.
  allowUnauthenticated: false

# For the Prometheus Operator.
podMonitor:
  enabled: false
  # Those that your Prometheus selects monitors by.
  labels: {}
