# One image serves every Pod. None is published: build it from helm/Dockerfile.
image:
  repository: dask-devbuf
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The options of DevbufPlugin. A size is bytes, "8 GiB", "80%", a fraction or auto.
plugin:
  # cuda, host, simulated or auto. With cuda, a worker whose GPU is unusable fails to start,
  # where auto would carry on without it.
  backend: cuda
  poolLimit: auto
  stagingLimit: auto
  # auto, direct or staged.
  route: auto
  spill: true
  # true runs the steps that it knows as compiled kernels. Also false, or always for tests.
  fuse: true
  # true runs a library's step on the host if the device refuses it. false makes that an error.
  hostFallback: true
  # true lets a task that is deadlocked over memory, and has changed nothing, run again.
  rerun: true
  # How long a request for memory waits while nothing is freed and no task ends.
  # Seconds, a duration such as 90s, or false for ever.
  waitLimit: 10 minutes

scheduler:
  cpu: 1
  memory: 4Gi
  service:
    # NodePort and LoadBalancer need TLS. The dashboard is never part of the Service.
    type: ClusterIP
    annotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  # Pods. Each runs one worker per GPU, or one worker if it has no GPU.
  replicas: 2
  # GPUs in each Pod. Only GPUs in the same Pod can use NVLink.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # Task threads of each worker.
  threads: 2
  # The next four are for the whole Pod. Sizes are in Mi, Gi or Ti.
  cpu: 2
  memory: 16Gi
  # /dev/shm, which is taken out of `memory`.
  shmSize: 1Gi
  # The node's disk, for data that Dask spills from host memory.
  spillSize: 20Gi
  # How long a stopping Pod may take to hand its data to the others.
  retireSeconds: 120
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  volumes: []
  volumeMounts: []

# Environment variables for every Pod, in Kubernetes' form. They replace the chart's own.
env: []
# An existing ServiceAccount for every Pod. Its API token is not mounted.
serviceAccountName: ""

tls:
  enabled: true
  # A Secret with ca.crt, tls.crt and tls.key. Empty means generate one, and keep it on upgrade.
  existingSecret: ""

networkPolicy:
  enabled: true
  # Peers that may connect, besides Pods in this namespace labelled dask-devbuf/client-of=RELEASE.
  clients: []
  # Peers that may reach the HTTP ports: metrics and the dashboard.
  monitors: []

# Dask's TLS does not cover UCX: connections to workers are neither encrypted nor authenticated.
ucx:
  enabled: false
  # The name under which the nodes offer RDMA devices. Each worker Pod asks for one.
  rdmaResource: ""

# Needs the Prometheus operator, and networkPolicy.monitors.
podMonitor:
  enabled: false
  labels: {}
