apiVersion: v2
name: dask-devbuf
description: A Dask scheduler and GPU workers with the dask-devbuf plugin
type: application
version: 0.3.0
appVersion: "0.1.0"
keywords: [dask, gpu, cuda]
annotations:
  licenses: BSD-3-Clause
