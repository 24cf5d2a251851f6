{{- $component := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $nannies := include "dask-devbuf.nannies" . | fromYamlArray }}

{{- $env := dict "DASK_SCHEDULER_ADDRESS" (include "dask-devbuf.schedulerAddress" .) }}
{{- range $option, $value := .Values.plugin }}
  {{- $_ := set $env (printf "DASK_DEVBUF__%s" (snakecase $option | upper)) $value }}
{{- end }}
{{- /* An image from before one of these options refuses its variable, so a default goes unsaid. */}}
{{- range $name, $default := dict "FUSE" "true" "HOST_FALLBACK" "true" "RERUN" "true" "WAIT_LIMIT" "10 minutes" }}
  {{- $variable := print "DASK_DEVBUF__" $name }}
  {{- if eq (toString (get $env $variable)) $default }}
    {{- $_ := unset $env $variable }}
  {{- end }}
{{- end }}
{{- /* Kubernetes evicts a Pod that overfills a volume, so Dask stops short of that. */}}
{{- $spill := div (mul (include "dask-devbuf.mebibytes" $worker.spillSize) 1024 9) (mul 10 (len $nannies)) }}
{{- $_ := set $env "DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL" (printf "%dKiB" $spill) }}
{{- if and .Values.ucx.enabled $worker.gpus (has .Values.plugin.backend (list "cuda" "auto")) }}
  {{- /* UCX starts before any preload, and wants the CUDA context to exist by then. */}}
  {{- $_ = set $env "DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT" "True" }}
{{- end -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dask-devbuf.componentMetadata" $component | nindent 2 }}
spec:
  replicas: {{ int $worker.replicas }}
  {{- /* There may be no spare GPU for an extra Pod. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "dask-devbuf.componentSelector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "dask-devbuf.podMetadata" $component | nindent 6 }}
    spec:
      {{- include "dask-devbuf.podSettings" $component | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $worker.retireSeconds 30 }}
      containers:
        - name: worker
          {{- include "dask-devbuf.containerSettings" . | nindent 10 }}
          command:
            {{- include "dask-devbuf.workerCommand" $nannies | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "dask-devbuf.env" (list . $env) | nindent 12 }}
          ports:
            {{- range $index, $nanny := $nannies }}
            - {name: comm-{{ $index }}, containerPort: {{ $nanny.worker_port }}}
            - {name: http-{{ $index }}, containerPort: {{ splitList ":" $nanny.dashboard_address | last }}}
            {{- end }}
          {{- /* Each probe imports Dask, so it runs often only until it first passes. */}}
          startupProbe:
            {{- include "dask-devbuf.lifecycle" (list $nannies "ready" 10) | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 120
          readinessProbe:
            {{- include "dask-devbuf.lifecycle" (list $nannies "ready" 10) | nindent 12 }}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 2
          lifecycle:
            preStop:
              {{- include "dask-devbuf.lifecycle" (list $nannies "retire" (int $worker.retireSeconds)) | nindent 14 }}
          resources:
            requests:
              cpu: {{ quote $worker.cpu }}
              memory: {{ $worker.memory }}
              ephemeral-storage: {{ $worker.spillSize }}
            limits:
              memory: {{ $worker.memory }}
              {{- with $worker.gpus }}
              {{ quote $worker.gpuResource }}: {{ . }}
              {{- end }}
              {{- with .Values.ucx.rdmaResource }}
              {{ quote . }}: 1
              {{- end }}
          volumeMounts:
            {{- include "dask-devbuf.volumeMounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            - {name: spill, mountPath: /spill}
            {{- with $worker.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "dask-devbuf.volumes" . | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $worker.shmSize }}}
        - name: spill
          emptyDir: {sizeLimit: {{ $worker.spillSize }}}
        {{- with $worker.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
