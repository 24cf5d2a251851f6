# A small cluster that needs no GPU. Build its image with --build-arg EXTRAS=monitoring.
plugin:
  backend: host

scheduler:
  cpu: 250m
  memory: 1Gi

worker:
  gpus: 0
  cpu: 500m
  memory: 3Gi
  shmSize: 256Mi
  spillSize: 4Gi
  tolerations: []
