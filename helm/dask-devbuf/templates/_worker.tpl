{{/* The arguments of each Nanny in a worker Pod, as a YAML list. Takes (list $ GROUP). */}}
{{- define "dask-devbuf.nannies" -}}
{{- $root := first . }}
{{- $group := last . }}
{{- $worker := $group.worker }}
{{- $count := int (max 1 $worker.gpus) }}
{{- /* /dev/shm, the nannies and the probe are charged to the Pod, and Dask counts none of them. */}}
{{- $reserved := add (include "dask-devbuf.mebibytes" $worker.shmSize) 512 }}
{{- $memory := div (sub (include "dask-devbuf.mebibytes" $worker.memory) $reserved) $count }}
{{- if lt $memory 256 }}
  {{- fail (printf "%[1]s.memory=%[2]s leaves less than 256Mi for each worker once %[1]s.shmSize=%[3]s and 512Mi of overhead are taken out. Raise %[1]s.memory, or lower %[1]s.shmSize." $group.path $worker.memory $worker.shmSize) }}
{{- end }}
{{- range until $count }}
- name: $(POD_NAME){{ if gt $count 1 }}-{{ . }}{{ end }}
  preload: dask_devbuf.preload
  preload_nanny: dask_devbuf.preload
  protocol: {{ ternary "ucx" (include "dask-devbuf.schedulerProtocol" $root) $root.Values.ucx.enabled }}
  host: $(POD_IP)
  worker_port: {{ add 9000 . }}
  dashboard_address: $(POD_IP):{{ add 9100 . }}
  nthreads: {{ $worker.threads }}
  memory_limit: {{ $memory }}MiB
  local_directory: /spill
  death_timeout: 120
  resources: {{ toJson $worker.daskResources }}
{{- end }}
{{- end }}

{{/*
Takes (list NANNIES GROUP). Several are started through `dask spec`, because `dask cuda worker`
gives them all one HTTP port, and those that lose it move to random ports that nothing scrapes.
*/}}
{{- define "dask-devbuf.workerCommand" -}}
{{- $nannies := first . }}
{{- $group := last . }}
{{- $command := list "dask" "worker" }}
{{- if eq (len $nannies) 1 }}
  {{- $resources := list }}
  {{- range $name, $amount := $group.worker.daskResources }}
    {{- $resources = append $resources (printf "%s=%s" $name (toJson $amount)) }}
  {{- end }}
  {{- range $option, $value := set (deepCopy (first $nannies)) "resources" (join "," $resources) }}
    {{- $command = append $command (printf "--%s=%v" (replace "_" "-" $option) $value) }}
  {{- end }}
  {{- $command = concat $command ($group.worker.extraArgs | default list) }}
{{- else }}
  {{- $spec := dict }}
  {{- $gpus := until (len $nannies) }}
  {{- $extra := include "dask-devbuf.argumentsAsOptions" $group | fromJson }}
  {{- range $index, $options := $nannies }}
    {{- /* A worker uses the first GPU listed, and must see the others to reach them by NVLink. */}}
    {{- $visible := concat (slice $gpus $index) (slice $gpus 0 $index) | join "," }}
    {{- $options = mergeOverwrite (dict "env" (dict "CUDA_VISIBLE_DEVICES" $visible)) $options $extra }}
    {{- $_ := set $spec (toString $index) (dict "cls" "distributed.Nanny" "opts" $options) }}
  {{- end }}
  {{- $command = list "dask" "spec" "--spec" (toPrettyJson $spec) }}
{{- end }}
{{- toYaml $command }}
{{- end }}

{{/* A group's extraArgs as a Nanny's arguments, since `dask spec` has no options for them. */}}
{{- define "dask-devbuf.argumentsAsOptions" -}}
{{- $known := list "--preload" "--preload-nanny" "--lifetime" "--lifetime-stagger" "--death-timeout" }}
{{- $words := list }}
{{- range .worker.extraArgs }}
  {{- $words = concat $words (ternary (regexSplit "=" . 2) (list .) (hasPrefix "--" .)) }}
{{- end }}
{{- $options := dict }}
{{- $waiting := "" }}
{{- range $words }}
  {{- if hasPrefix "preload" $waiting }}
    {{- $_ := set $options $waiting (append (get $options $waiting | default (list "dask_devbuf.preload")) .) }}
    {{- $waiting = "" }}
  {{- else if $waiting }}
    {{- $_ := set $options $waiting . }}
    {{- $waiting = "" }}
  {{- else if eq . "--lifetime-restart" }}
    {{- $_ := set $options "lifetime_restart" true }}
  {{- else if has . $known }}
    {{- $waiting = trimPrefix "--" . | replace "-" "_" }}
  {{- else }}
    {{- fail (printf "%s.extraArgs has %q, but a Pod with several GPUs takes only --lifetime-restart, %s. Give other settings as DASK_* variables in env." $.path . (join ", " $known)) }}
  {{- end }}
{{- end }}
{{- with $waiting }}
  {{- fail (printf "%s.extraArgs ends with --%s, which needs a value." $.path (replace "_" "-" .)) }}
{{- end }}
{{- toJson $options }}
{{- end }}

{{/* The variables of a worker Pod, as a JSON object. Takes (list $ GROUP). */}}
{{- define "dask-devbuf.workerVariables" -}}
{{- $root := first . }}
{{- $group := last . }}
{{- $worker := $group.worker }}
{{- $env := dict "DASK_SCHEDULER_ADDRESS" (include "dask-devbuf.schedulerAddress" $root) "DEVBUF_POD_FOLDER" "/tmp" }}
{{- range $option, $value := $group.plugin }}
  {{- $_ := set $env (printf "DASK_DEVBUF__%s" (snakecase $option | upper)) $value }}
{{- end }}
{{- /* An image from before one of these options refuses its variable, so a default goes unsaid. */}}
{{- range $name, $default := dict "FUSE" "true" "HOST_FALLBACK" "true" "RERUN" "true" "WAIT_LIMIT" "10 minutes" }}
  {{- $variable := print "DASK_DEVBUF__" $name }}
  {{- if eq (toString (get $env $variable)) $default }}
    {{- $_ := unset $env $variable }}
  {{- end }}
{{- end }}
{{- /* Pods that share a card cannot count each other. Their CUDA contexts need the rest of it. */}}
{{- if and $worker.gpus (gt (int $worker.podsPerGpu) 1) (eq (toString $group.plugin.poolLimit) "auto") }}
  {{- $_ := set $env "DASK_DEVBUF__POOL_LIMIT" (printf "%.2f%%" (divf 80 $worker.podsPerGpu)) }}
{{- end }}
{{- /* Dask's monitor asks NVML for the whole card's memory, and dies of the refusal. */}}
{{- if or (eq (toString $worker.gpuSharing) "mig") (contains "/mig-" $worker.gpuResource) }}
  {{- $_ := set $env "DASK_DISTRIBUTED__DIAGNOSTICS__NVML" "False" }}
{{- end }}
{{- /* Kubernetes evicts a Pod that overfills a volume, so spills and shuffles stop short of that. */}}
{{- $spill := div (mul (include "dask-devbuf.mebibytes" $worker.spillSize) 1024 9) (mul 10 (max 1 $worker.gpus)) }}
{{- $_ := set $env "DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL" (printf "%dKiB" $spill) }}
{{- if and $root.Values.ucx.enabled $worker.gpus (has $group.plugin.backend (list "cuda" "auto")) }}
  {{- /* UCX starts before any preload, and wants the CUDA context to exist by then. */}}
  {{- $_ = set $env "DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT" "True" }}
{{- end }}
{{- toJson $env }}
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
