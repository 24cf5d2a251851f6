{{- range $group := include "dask-devbuf.groups" . | fromJsonArray }}
{{- $worker := $group.worker }}
{{- $component := list $ $group.component }}
{{- $nannies := include "dask-devbuf.nannies" (list $ $group) | fromYamlArray }}
{{- $env := include "dask-devbuf.workerVariables" (list $ $group) | fromJson }}
{{- $spill := $worker.spillVolume | default (dict "emptyDir" (dict "sizeLimit" $worker.spillSize)) }}
{{- /* MPS has the device plugin mount a /dev/shm of its own. */}}
{{- $hasShm := not (and $worker.gpus (eq (toString $worker.gpuSharing) "mps")) }}

{{- $grace := add $worker.retireSeconds 30 }}
{{- $retire := int $worker.retireSeconds }}
{{- with $worker.noticeSeconds }}
  {{- /* The rest is for the hook to start, and for the workers to close. */}}
  {{- $grace = int . }}
  {{- $retire = min $retire (sub . 10) }}
{{- end }}

{{- $requests := dict "cpu" (toString $worker.cpu) "memory" $worker.memory }}
{{- $limits := dict "memory" $worker.memory }}
{{- if hasKey $spill "emptyDir" }}
  {{- $_ := set $requests "ephemeral-storage" $worker.spillSize }}
{{- end }}
{{- with $worker.gpus }}
  {{- $_ := set $limits $worker.gpuResource . }}
{{- end }}
{{- if and $.Values.ucx.rdmaResource (or $worker.gpus (not $.Values.workerGroups)) }}
  {{- $_ := set $limits $.Values.ucx.rdmaResource 1 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dask-devbuf.componentMetadata" $component | nindent 2 }}
spec:
  {{- /* With a count here, each upgrade would undo the autoscaler's. */}}
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  {{- /* There may be no spare GPU for an extra Pod. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "dask-devbuf.componentSelector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "dask-devbuf.podMetadata" (append $component $worker) | nindent 6 }}
    spec:
      {{- include "dask-devbuf.podSettings" (list $ $worker) | nindent 6 }}
      terminationGracePeriodSeconds: {{ $grace }}
      containers:
        - name: worker
          {{- include "dask-devbuf.containerSettings" $ | nindent 10 }}
          command:
            {{- include "dask-devbuf.workerCommand" (list $nannies $group) | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "dask-devbuf.env" (list $ $env $worker.env) | nindent 12 }}
          {{- with $worker.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
              {{- include "dask-devbuf.lifecycle" (list $nannies "retire" $retire) | nindent 14 }}
          resources:
            {{- mergeOverwrite (dict "requests" $requests "limits" $limits) ($worker.resources | default dict) | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "dask-devbuf.volumeMounts" $ | nindent 12 }}
            {{- if $hasShm }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            - {name: spill, mountPath: /spill}
            {{- with $worker.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "dask-devbuf.volumes" $ | nindent 8 }}
        {{- if $hasShm }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $worker.shmSize }}}
        {{- end }}
        {{- prepend ($worker.volumes | default list) (set (deepCopy $spill) "name" "spill") | toYaml | nindent 8 }}
{{- end }}
