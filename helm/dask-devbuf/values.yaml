# README.md has the topics that span several values. Sizes of Pods and volumes are in Mi, Gi or Ti.

# One image serves every Pod. None is published: build it from helm/Dockerfile.
image:
  repository: dask-devbuf
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The options of DevbufPlugin: see docs/configuration.md. A size is bytes, "8 GiB", "80%", a fraction
# or auto. If fuse or an option after it is missing, as under --reuse-values, it takes its default.
plugin:
  # cuda, host, simulated or auto. With cuda, a worker whose GPU is unusable fails to start,
  # where auto would carry on without it.
  backend: cuda
  # Each worker's device memory, and its pinned host memory.
  poolLimit: auto
  stagingLimit: auto
  # auto, direct or staged.
  route: auto
  # true moves results to the host when the pool is full. false makes a full pool an error.
  spill: true
  # true runs the steps that it knows as compiled kernels. Also false, or always for tests.
  fuse: true
  # true runs a library's step on the host if the device refuses it. false makes that an error.
  hostFallback: true
  # true lets a task that is deadlocked over memory, and has changed nothing, run again.
  rerun: true
  # How long a request for memory waits while nothing is freed and no task ends.
  # Seconds, a duration in lower case such as 90s, or false for ever.
  waitLimit: 10 minutes

scheduler:
  # cpu is a request. memory is a request and a limit.
  cpu: 1
  memory: 4Gi
  service:
    # NodePort and LoadBalancer need TLS. The dashboard is never part of the Service.
    type: ClusterIP
    annotations: {}
  # Further requests and limits, such as {limits: {cpu: 2}}.
  resources: {}
  # Further options of `dask scheduler`. Kubernetes expands $(NAME) here and in env; $$ escapes that.
  extraArgs: []
  # The rest are as in a Pod or its container. The test Pods are placed and labelled like this one.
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
  # The name under which the nodes offer GPUs or MIG slices.
  gpuResource: nvidia.com/gpu
  # none, mig, timeSlicing or mps.
  # mig turns off Dask's GPU monitor, which is not allowed to ask about the whole card. A resource
  # such as nvidia.com/mig-3g.40gb implies it. Set it where slices are offered as nvidia.com/gpu.
  # timeSlicing and mps need podsPerGpu. mps leaves /dev/shm to the device plugin.
  gpuSharing: none
  # How many Pods the device plugin puts on a card, since they cannot see each other.
  # Unless plugin.poolLimit is set, each takes an equal part of 80% of the card.
  podsPerGpu: 1
  # What each worker offers to tasks, such as {GPU: 1}. It also offers its group's name as a
  # Dask resource, one for each thread.
  daskResources: {}
  # Task threads of each worker.
  threads: 2
  # The next four are for the whole Pod. Its workers share the memory that is left after shmSize
  # and 512Mi of overhead.
  cpu: 2
  memory: 16Gi
  # /dev/shm, which is taken out of `memory`.
  shmSize: 1Gi
  # Disk for spilled data and P2P shuffles. Together they stop at 90% of it, since a full volume
  # gets the Pod evicted. A shuffle that needs more fails.
  spillSize: 20Gi
  # A volume source without its name, such as ephemeral. Empty means the node's disk. It must hold
  # spillSize for each Pod that uses it. The restricted standard forbids hostPath; elsewhere, the
  # Pod's user must be able to write that folder.
  spillVolume: {}
  # How long a stopping Pod may take to hand its data to the others.
  retireSeconds: 120
  # The notice that a spot node gets. The Pod stops within it, and has 12 s less than this to hand
  # its data over. 0 means no such limit.
  noticeSeconds: 0
  # Where this group alone differs from `plugin` and `autoscaling`.
  plugin: {}
  autoscaling: {}
  # Further requests and limits, such as {limits: {cpu: 4}}.
  resources: {}
  # Further options of `dask worker`. A Pod with several GPUs takes only those for preloads,
  # lifetime and --death-timeout. Kubernetes expands $(NAME) here and in env; $$ escapes that.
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
# Labels, annotations, nodeSelector, resources and daskResources are merged by key, and {} clears
# them. Any other value replaces the default group's. null removes a key of nodeSelector, or a group.
# Where there are several groups, one with no GPU takes the host backend, and asks for no RDMA device
# unless its resources do.
workerGroups: {}

# Needs KEDA. Each group then has as many Pods as its tasks and data need, and not `replicas`.
autoscaling:
  enabled: false
  # For each group. scatter and wait_for_workers need a minimum of 1.
  minReplicas: 0
  maxReplicas: 4
  # How long a Pod must have been unneeded before it leaves.
  idleSeconds: 300
  # The NetworkPolicy lets this namespace ask for the counts.
  kedaNamespace: keda

# A drain then takes one Pod of a group at a time.
podDisruptionBudget:
  enabled: false
  # true makes a drain wait for you to move the scheduler, whose restart loses all work and data.
  protectScheduler: true

# For every Pod. Set an id to false to leave it out, as OpenShift needs for all three.
# A Pod with volumes of yours also gets fsGroupChangePolicy: OnRootMismatch.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault

# The start of the objects' names. Empty means the release's name.
# Set it if the chart is twice a subchart of one release.
fullnameOverride: ""

# Environment variables for every Pod, in Kubernetes' form. They replace the chart's own.
# Any Dask setting can be a DASK_* variable.
env: []
# An existing ServiceAccount for every Pod. Its API token is not mounted.
serviceAccountName: ""

tls:
  enabled: true
  # A Secret with ca.crt, tls.crt and tls.key. Empty means generate one, and keep it on upgrade.
  existingSecret: ""
  # cert-manager makes and renews the certificates, so every render is the same, as Argo CD needs.
  certManager:
    enabled: false
    duration: 2160h

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach Dask's ports, besides Pods in this namespace that are
  # labelled dask-devbuf/client-of=RELEASE.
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

# Scrapes the scheduler and every worker. It needs the Prometheus operator, and Prometheus must be
# listed in networkPolicy.monitors.
podMonitor:
  enabled: false
  labels: {}
