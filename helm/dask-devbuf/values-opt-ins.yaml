# NVLink inside each Pod, RDMA between Pods, and Prometheus.
# The names of the RDMA resource, the network and the namespace differ from site to site.
worker:
  gpus: 4
  cpu: 16
  memory: 128Gi
  shmSize: 8Gi
  spillSize: 200Gi
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: rdma-network

# Dask's TLS does not cover UCX: connections to workers are neither encrypted nor authenticated.
ucx:
  enabled: true
  rdmaResource: rdma/hca

podMonitor:
  enabled: true

networkPolicy:
  monitors:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
