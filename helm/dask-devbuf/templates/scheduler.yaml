{{- $component := list . "scheduler" }}
{{- $scheduler := .Values.scheduler }}
{{- $autoscaled := include "dask-devbuf.autoscaled" . }}
{{- $env := dict }}
{{- if $autoscaled }}
  {{- $_ := set $env "DEVBUF_SCALING_ADDRESS" "0.0.0.0:8788" }}
{{- end }}
{{- $memory := dict "memory" $scheduler.memory }}
{{- $resources := dict "requests" (merge (dict "cpu" (toString $scheduler.cpu)) $memory) "limits" $memory -}}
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
      {{- include "dask-devbuf.podMetadata" (append $component $scheduler) | nindent 6 }}
    spec:
      {{- include "dask-devbuf.podSettings" (list . $scheduler) | nindent 6 }}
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
            {{- with $scheduler.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            {{- include "dask-devbuf.env" (list . $env $scheduler.env) | nindent 12 }}
          {{- with $scheduler.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: comm, containerPort: 8786}
            - {name: http, containerPort: 8787}
            {{- if $autoscaled }}
            - {name: scaling, containerPort: 8788}
            {{- end }}
          {{- /* Patient, because a large graph can hold the event loop for a long time. */}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          resources:
            {{- mergeOverwrite $resources ($scheduler.resources | default dict) | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "dask-devbuf.volumeMounts" . | nindent 12 }}
            {{- with $scheduler.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "dask-devbuf.volumes" . | nindent 8 }}
        {{- with $scheduler.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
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
