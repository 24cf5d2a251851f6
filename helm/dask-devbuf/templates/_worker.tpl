{{/* The arguments of each Nanny in a worker Pod, as a YAML list. */}}
{{- define "dask-devbuf.nannies" -}}
{{- $worker := .Values.worker }}
{{- $count := int (max 1 $worker.gpus) }}
{{- /* /dev/shm, the nannies and the probe are charged to the Pod, and Dask counts none of them. */}}
{{- $reserved := add (include "dask-devbuf.mebibytes" $worker.shmSize) 512 }}
{{- $memory := div (sub (include "dask-devbuf.mebibytes" $worker.memory) $reserved) $count }}
{{- if lt $memory 256 }}
  {{- fail (printf "worker.memory=%s leaves less than 256Mi for each worker once worker.shmSize=%s and 512Mi of overhead are taken out. Raise worker.memory, or lower worker.shmSize." $worker.memory $worker.shmSize) }}
{{- end }}
{{- range until $count }}
- name: $(POD_NAME){{ if gt $count 1 }}-{{ . }}{{ end }}
  preload: dask_devbuf.preload
  protocol: {{ ternary "ucx" (include "dask-devbuf.schedulerProtocol" $) $.Values.ucx.enabled }}
  host: $(POD_IP)
  worker_port: {{ add 9000 . }}
  dashboard_address: $(POD_IP):{{ add 9100 . }}
  nthreads: {{ $worker.threads }}
  memory_limit: {{ $memory }}MiB
  local_directory: /spill
  death_timeout: 120
{{- end }}
{{- end }}

{{/*
Takes the list of nannies. Several are started through `dask spec`, because `dask cuda worker`
gives them all one HTTP port, and those that lose it move to random ports that nothing scrapes.
*/}}
{{- define "dask-devbuf.workerCommand" -}}
{{- $command := list "dask" "worker" }}
{{- if eq (len .) 1 }}
  {{- range $option, $value := first . }}
    {{- $command = append $command (printf "--%s=%v" (replace "_" "-" $option) $value) }}
  {{- end }}
{{- else }}
  {{- $spec := dict }}
  {{- $gpus := until (len .) }}
  {{- range $index, $options := . }}
    {{- /* A worker uses the first GPU listed, and must see the others to reach them by NVLink. */}}
    {{- $visible := concat (slice $gpus $index) (slice $gpus 0 $index) | join "," }}
    {{- $options = merge (dict "env" (dict "CUDA_VISIBLE_DEVICES" $visible)) $options }}
    {{- $_ := set $spec (toString $index) (dict "cls" "distributed.Nanny" "opts" $options) }}
  {{- end }}
  {{- $command = list "dask" "spec" "--spec" (toPrettyJson $spec) }}
{{- end }}
{{- toYaml $command }}
{{- end }}

{{/*
Takes (list NANNIES ACTION SECONDS). Kubernetes does not expand $(POD_IP) in probes and hooks, so
the command reads that variable itself.
*/}}
{{- define "dask-devbuf.lifecycle" -}}
exec:
  command:
    - python
    - -m
    - dask_devbuf._cli.lifecycle
    - {{ index . 1 }}
    - --timeout={{ index . 2 }}
    - --protocol={{ (first (first .)).protocol }}
    {{- range first . }}
    - {{ quote .worker_port }}
    {{- end }}
{{- end }}
