# The plugin under the Dask operator, as an alternative to the chart. Build the image from
# helm/Dockerfile and name it below.
#
# The operator talks to the scheduler without a certificate, so this cluster has no TLS: any Pod
# that can reach it can run code on it. Keep it behind a NetworkPolicy.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: devbuf
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: &image dask-devbuf:0.1.0
          securityContext: &container-security
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command:
            - dask
            - scheduler
            - --preload=dask_devbuf.preload
            - --host=0.0.0.0
            - --port=8786
            - --dashboard-address=0.0.0.0:8787
          # The operator finds the ports by these names.
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {path: /health, port: http-dashboard}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          resources:
            requests: {cpu: "1"}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 4Gi}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: devbuf
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}

  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: *pod-security
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: *image
          securityContext: *container-security
          # The operator sets DASK_WORKER_NAME and DASK_SCHEDULER_ADDRESS.
          command:
            - dask
            - worker
            - --preload=dask_devbuf.preload
            - --name=$(DASK_WORKER_NAME)
            - --host=$(POD_IP)
            - --worker-port=9000
            - --dashboard-address=$(POD_IP):9100
            - --nthreads=2
            - --memory-limit=14GiB
            - --local-directory=/spill
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: DASK_DEVBUF__BACKEND, value: cuda}
            - {name: DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL, value: 18GiB}
          ports:
            - {name: tcp-comm, containerPort: 9000, protocol: TCP}
            - {name: http-dashboard, containerPort: 9100, protocol: TCP}
          resources:
            requests: {cpu: "2", ephemeral-storage: 20Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: spill, mountPath: /spill}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 4Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: spill
          emptyDir: {sizeLimit: 20Gi}
