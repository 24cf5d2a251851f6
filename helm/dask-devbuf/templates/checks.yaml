{{- /* Conflicts between values, which the schema could refuse but not explain. */}}
{{- $name := include "dask-devbuf.name" . }}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) }}
  {{- fail (printf "The release name %q goes into a Service's name, so it must begin with a letter and have no dots." $name) }}
{{- end }}
{{- with .Values }}
  {{- if and (ne .scheduler.service.type "ClusterIP") (not .tls.enabled) }}
    {{- fail (printf "scheduler.service.type=%s with tls.enabled=false would let anyone who reaches the scheduler run code on the cluster. Enable TLS, or keep ClusterIP and use kubectl port-forward." .scheduler.service.type) }}
  {{- end }}
  {{- if and .tls.existingSecret (not .tls.enabled) }}
    {{- fail "tls.existingSecret is set but tls.enabled=false, so nothing would be encrypted. Enable TLS, or clear the name." }}
  {{- end }}
  {{- if and (dig "certManager" "enabled" false .tls) (or .tls.existingSecret (not .tls.enabled)) }}
    {{- fail "tls.certManager.enabled=true needs tls.enabled=true, and no tls.existingSecret." }}
  {{- end }}
  {{- if and .ucx.rdmaResource (not .ucx.enabled) }}
    {{- fail "ucx.rdmaResource is set but ucx.enabled=false, and only UCX can use RDMA. Enable UCX, or clear the name." }}
  {{- end }}
  {{- if and .ucx.enabled (not .networkPolicy.enabled) }}
    {{- fail "ucx.enabled=true with networkPolicy.enabled=false would let any Pod run code on the workers, because Dask's TLS does not cover UCX. Set networkPolicy.enabled=true, or ucx.enabled=false." }}
  {{- end }}
  {{- if and .podMonitor.enabled .networkPolicy.enabled (not .networkPolicy.monitors) }}
    {{- fail "podMonitor.enabled=true but networkPolicy.monitors is empty, so every scrape would be blocked. List Prometheus there, as values-opt-ins.yaml does." }}
  {{- end }}
  {{- if hasKey (.workerGroups | default dict) "worker" }}
    {{- fail "workerGroups.worker has the name of the default group. Choose another, or set its values under worker." }}
  {{- end }}
{{- end }}

{{- $fixed := list "--host" "--interface" "--protocol" "--dashboard-address" "--tls-ca-file" "--tls-cert" "--tls-key" }}
{{- $volumes := ternary (list "tmp" "tls") (list "tmp") .Values.tls.enabled }}
{{- include "dask-devbuf.checkPod" (list "scheduler" .Values.scheduler (append $fixed "--port") $volumes) }}
{{- $fixed = concat $fixed (list "--name" "--worker-port" "--listen-address" "--contact-address" "--nworkers" "--nthreads" "--memory-limit" "--local-directory" "--resources" "--no-nanny") }}

{{- $groups := include "dask-devbuf.groups" . | fromJsonArray }}
{{- range $group := $groups }}
  {{- $path := .path }}
  {{- $worker := .worker }}
  {{- $sharing := $worker.gpuSharing | default "none" }}
  {{- include "dask-devbuf.checkPod" (list $path $worker $fixed (concat $volumes (list "shm" "spill"))) }}
  {{- if and (eq .plugin.backend "cuda") (not $worker.gpus) }}
    {{- fail (printf "plugin.backend=cuda needs a GPU but %s.gpus=0. Set plugin.backend=host, as values-cpu.yaml does." $path) }}
  {{- end }}
  {{- if and (eq .plugin.backend "cuda") (eq .plugin.route "direct") (not $.Values.ucx.enabled) }}
    {{- fail (printf "plugin.route=direct, for %s, needs ucx.enabled=true, because TCP cannot carry GPU memory. Enable UCX, or set plugin.route=auto." $path) }}
  {{- end }}
  {{- if and (ne .name "worker") $worker.gpus (eq .plugin.backend "host") (not (dig "plugin" "backend" "" $worker)) }}
    {{- fail (printf "%[1]s has GPUs, which plugin.backend=host would leave idle. Set %[1]s.plugin.backend." $path) }}
  {{- end }}
  {{- range $kind, $amounts := $worker.resources }}
    {{- if hasKey $amounts $worker.gpuResource }}
      {{- fail (printf "%[1]s.resources.%[3]s has %[2]s. Set %[1]s.gpus, which also starts a worker for each." $path $worker.gpuResource $kind) }}
    {{- end }}
  {{- end }}
  {{- with dig "spillVolume" "emptyDir" dict $worker }}
    {{- if or .medium (ne (.sizeLimit | default $worker.spillSize | toString) $worker.spillSize) }}
      {{- fail (printf "%[1]s.spillVolume.emptyDir must be on disk, and its size comes from %[1]s.spillSize. Set that." $path) }}
    {{- end }}
  {{- end }}
  {{- if and $worker.gpus (has $sharing (list "timeSlicing" "mps")) }}
    {{- if and (lt (int $worker.podsPerGpu) 2) (eq (toString .plugin.poolLimit) "auto") }}
      {{- fail (printf "%[1]s.gpuSharing=%[2]s needs %[1]s.podsPerGpu or plugin.poolLimit, or the first Pod would take the whole card." $path $sharing) }}
    {{- end }}
    {{- if gt (int $worker.gpus) 1 }}
      {{- fail (printf "%[1]s.gpuSharing=%[2]s needs %[1]s.gpus=1, because two shares can be of one card." $path $sharing) }}
    {{- end }}
  {{- end }}
  {{- if and (gt (int $worker.podsPerGpu) 1) (eq $sharing "none") }}
    {{- fail (printf "%[1]s.podsPerGpu is above 1 but %[1]s.gpuSharing=none. Say how the card is shared." $path) }}
  {{- end }}
  {{- range $other := $groups }}
    {{- if and (ne $other.name $group.name) (hasKey $worker.daskResources $other.name) }}
      {{- fail (printf "%s.daskResources.%s has the name of another group, whose tasks it would take." $path $other.name) }}
    {{- end }}
  {{- end }}
  {{- if .autoscaling.enabled }}
    {{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
      {{- fail (printf "autoscaling.minReplicas=%v is above autoscaling.maxReplicas=%v for %s." .autoscaling.minReplicas .autoscaling.maxReplicas $path) }}
    {{- end }}
    {{- if gt (len (printf "keda-hpa-%s-%s" $name .component)) 63 }}
      {{- fail (printf "KEDA takes names of at most 54 characters, and %s gives %s-%s. Shorten it, or set fullnameOverride." $path $name .component) }}
    {{- end }}
  {{- end }}
{{- end }}
