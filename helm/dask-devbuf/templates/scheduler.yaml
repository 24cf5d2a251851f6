{{- $component := list . "scheduler" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dask-devbuf.componentMetadata" $component | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two schedulers behind one Service would split the workers between them. */}}
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "dask-devbuf.componentSelector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "dask-devbuf.podMetadata" $component | nindent 6 }}
    spec:
      {{- include "dask-devbuf.podSettings" $component | nindent 6 }}
      containers:
        - name: scheduler
          {{- include "dask-devbuf.containerSettings" . | nindent 10 }}
          command:
            - dask
            - scheduler
            - --preload=dask_devbuf.preload
            - --protocol={{ include "dask-devbuf.schedulerProtocol" . }}
            {{- /* Not the Pod's address alone: kubectl port-forward arrives on loopback. */}}
            - --host=0.0.0.0
            - --port=8786
            - --dashboard-address=0.0.0.0:8787
          env:
            {{- include "dask-devbuf.env" (list . dict) | nindent 12 }}
          ports:
            - {name: comm, containerPort: 8786}
            - {name: http, containerPort: 8787}
          {{- /* Patient, because a large graph can hold the event loop for a long time. */}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          resources:
            requests:
              cpu: {{ quote .Values.scheduler.cpu }}
              memory: {{ .Values.scheduler.memory }}
            limits:
              memory: {{ .Values.scheduler.memory }}
          volumeMounts:
            {{- include "dask-devbuf.volumeMounts" . | nindent 12 }}
      volumes:
        {{- include "dask-devbuf.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "dask-devbuf.componentMetadata" $component | nindent 2 }}
  {{- with .Values.scheduler.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.scheduler.service.type }}
  selector:
    {{- include "dask-devbuf.componentSelector" $component | nindent 4 }}
  {{- /* The dashboard has no authentication, so it stays out. */}}
  ports:
    - {name: comm, port: 8786, targetPort: comm}
