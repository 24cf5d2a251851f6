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
  # Further requests and limits, such as {limits: {cpu: 2}}.
  resources: {}
  # Further options of `dask scheduler`.
  extraArgs: []
  # The rest are as in a Pod or its container.
  env: []
  envFrom: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

# The default group of workers, and what the other groups start from.
worker:
  # Pods. Each runs one worker per GPU, or one worker if it has no GPU.
  replicas: 2
  # GPUs in each Pod. Only GPUs in the same Pod can use NVLink.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # none, mig, timeSlicing or mps.
  gpuSharing: none
  # How many Pods share a card. Each takes 80% of it, divided by this.
  podsPerGpu: 1
  # What each worker offers to tasks, such as {GPU: 1}, besides its group's name.
  daskResources: {}
  # Task threads of each worker.
  threads: 2
  # The next four are for the whole Pod. Sizes are in Mi, Gi or Ti.
  cpu: 2
  memory: 16Gi
  # /dev/shm, which is taken out of `memory`.
  shmSize: 1Gi
  # Disk for spilled data and shuffles.
  spillSize: 20Gi
  # A volume of that size, without its name. Empty means the node's disk.
  spillVolume: {}
  # How long a stopping Pod may take to hand its data to the others.
  retireSeconds: 120
  # The warning that a spot node gets, within which the Pod then stops. 0 means no such limit.
  noticeSeconds: 0
  # Where this group alone differs from `plugin` and `autoscaling`.
  plugin: {}
  autoscaling: {}
  # Further requests and limits, such as {limits: {cpu: 4}}.
  resources: {}
  # Further options of `dask worker`.
  extraArgs: []
  # The rest are as in a Pod or its container.
  env: []
  envFrom: []
  runtimeClassName: ""
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  volumes: []
  volumeMounts: []

# Further groups, by name. Each has the values in which it differs from `worker`.
workerGroups: {}

# Needs KEDA. Each group then has as many Pods as its tasks and data need, and not `replicas`.
autoscaling:
  enabled: false
  minReplicas: 0
  maxReplicas: 4
  # How long a Pod must have been unneeded before it leaves.
  idleSeconds: 300
  # The NetworkPolicy lets this namespace ask for the counts.
  kedaNamespace: keda

# A drain then takes one Pod of a group at a time.
podDisruptionBudget:
  enabled: false
  # It never takes the scheduler, with which all work and data would go.
  protectScheduler: true

# For every Pod. Set an id to false to leave it out, as OpenShift needs for all three.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault

# The start of the objects' names. Empty means the release's name.
fullnameOverride: ""

# Environment variables for every Pod, in Kubernetes' form. They replace the chart's own.
env: []
# An existing ServiceAccount for every Pod. Its API token is not mounted.
serviceAccountName: ""

tls:
  enabled: true
  # A Secret with ca.crt, tls.crt and tls.key. Empty means generate one, and keep it on upgrade.
  existingSecret: ""
  # Has cert-manager make the certificates and renew them. Every render is then the same.
  certManager:
    enabled: false
    duration: 2160h

networkPolicy:
  enabled: true
  # Peers that may connect, besides Pods in this namespace labelled dask-devbuf/client-of=RELEASE.
  clients: []
  # Peers that may reach the HTTP ports: metrics and the dashboard.
  monitors: []

# Dask's TLS does not cover UCX: connections to workers are neither encrypted nor authenticated.
# So it needs networkPolicy.enabled.
ucx:
  enabled: false
  # The name under which the nodes offer RDMA devices. Each worker Pod asks for one,
  # unless it has no GPU and there are several groups.
  rdmaResource: ""

# Needs the Prometheus operator, and networkPolicy.monitors.
podMonitor:
  enabled: false
  labels: {}
