{{/*
The groups of workers, as a JSON list: `worker` first, and then each of `workerGroups` by name.
Each has its `name`, its `component`, the `path` of its values for messages, and its `worker`,
`plugin` and `autoscaling` values in full. Under --reuse-values, newer values may be missing.
*/}}
{{- define "dask-devbuf.groups" -}}
{{- $groups := list (include "dask-devbuf.group" (list . "worker" dict) | fromJson) }}
{{- range $name, $own := .Values.workerGroups }}
  {{- /* With null, a later values file removes a group. */}}
  {{- if not (kindIs "invalid" $own) }}
    {{- $groups = append $groups (include "dask-devbuf.group" (list $ $name $own) | fromJson) }}
  {{- end }}
{{- end }}
{{- toJson $groups }}
{{- end }}

{{/* Takes (list $ NAME VALUES). */}}
{{- define "dask-devbuf.group" -}}
{{- $values := (first .).Values }}
{{- $name := index . 1 }}
{{- $own := last . }}
{{- $worker := deepCopy $values.worker }}
{{- /* These two say how the default group differs from the chart, so no other inherits them. */}}
{{- if ne $name "worker" }}
  {{- $worker = omit $worker "plugin" "autoscaling" }}
{{- end }}
{{- range $key, $value := $own }}
  {{- if and $value (has $key (list "podLabels" "podAnnotations" "nodeSelector" "resources" "daskResources")) }}
    {{- $value = mergeOverwrite (get $worker $key | default dict) $value }}
  {{- end }}
  {{- $_ := set $worker $key $value }}
{{- end }}
{{- range $key, $value := $own.nodeSelector | default $worker.nodeSelector }}
  {{- if kindIs "invalid" $value }}
    {{- $_ := unset $worker.nodeSelector $key }}
  {{- end }}
{{- end }}

{{- $plugin := deepCopy $values.plugin }}
{{- if and $values.workerGroups (not $worker.gpus) (eq $plugin.backend "cuda") }}
  {{- $_ := set $plugin "backend" "host" }}
{{- end }}
{{- range $key, $value := $worker.plugin }}
  {{- $_ := set $plugin $key $value }}
{{- end }}

{{- $autoscaling := dict "enabled" false "minReplicas" 0 "maxReplicas" 4 }}
{{- range list $values.autoscaling $worker.autoscaling }}
  {{- range $key, $value := . }}
    {{- $_ := set $autoscaling $key $value }}
  {{- end }}
{{- end }}

{{- $_ := set $worker "daskResources" (merge (deepCopy ($worker.daskResources | default dict)) (dict $name $worker.threads)) }}
{{- $isDefault := eq $name "worker" }}
{{- dict
  "name" $name
  "component" (ternary "worker" (print "worker-" $name) $isDefault)
  "path" (ternary "worker" (print "workerGroups." $name) $isDefault)
  "worker" $worker "plugin" $plugin "autoscaling" $autoscaling
  | toJson }}
{{- end }}

{{/* Any text if a group is autoscaled, and none otherwise. */}}
{{- define "dask-devbuf.autoscaled" -}}
{{- range include "dask-devbuf.groups" . | fromJsonArray }}
  {{- if .autoscaling.enabled }}yes{{ end }}
{{- end }}
{{- end }}

{{/* How many workers the cluster has when it is idle. */}}
{{- define "dask-devbuf.leastWorkers" -}}
{{- $count := 0 }}
{{- range include "dask-devbuf.groups" . | fromJsonArray }}
  {{- $pods := ternary .autoscaling.minReplicas .worker.replicas .autoscaling.enabled }}
  {{- $count = add $count (mul $pods (max 1 .worker.gpus)) }}
{{- end }}
{{- $count }}
{{- end }}

{{/* The names of the worker Pods' ports that begin with a prefix. Takes (list $ PREFIX). */}}
{{- define "dask-devbuf.workerPorts" -}}
{{- $prefix := last . }}
{{- $most := 1 }}
{{- range include "dask-devbuf.groups" (first .) | fromJsonArray }}
  {{- $most = max $most .worker.gpus }}
{{- end }}
{{- range until (int $most) }}
- port: {{ $prefix }}-{{ . }}
{{- end }}
{{- end }}
