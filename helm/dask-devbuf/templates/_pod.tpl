{{/* What the scheduler, the workers and the tests have in common. */}}

{{/* Takes (list $ COMPONENT VALUES), where VALUES are the scheduler's or a group's. */}}
{{- define "dask-devbuf.podMetadata" -}}
{{- $root := first . }}
{{- $annotations := deepCopy ((last .).podAnnotations | default dict) }}
{{- if eq (include "dask-devbuf.tlsSource" $root) "generated" }}
  {{- $_ := set $annotations "checksum/tls" (include "dask-devbuf.certificates" $root | sha256sum) }}
{{- end -}}
labels:
  {{- include "dask-devbuf.componentSelector" (initial .) | nindent 2 }}
  {{- with (last .).podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list $ VALUES), and places the Pod as they say. */}}
{{- define "dask-devbuf.podSettings" -}}
{{- $values := (first .).Values }}
{{- $own := last . }}
{{- /* Under --reuse-values, a release from before podSecurityContext has none. */}}
{{- $usual := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $security := dict }}
{{- range $key, $value := $values.podSecurityContext | default $usual }}
  {{- /* Helm can lose a null on its way to a subchart, so false leaves an id out too. */}}
  {{- if not (or (kindIs "invalid" $value) (and (ne $key "runAsNonRoot") (eq (toString $value) "false"))) }}
    {{- $_ := set $security $key $value }}
  {{- end }}
{{- end }}
{{- /* Otherwise the kubelet gives every file of a data volume to the group, at each mount. */}}
{{- if and (or $own.volumes $own.spillVolume) (not $security.fsGroupChangePolicy) }}
  {{- $_ := set $security "fsGroupChangePolicy" "OnRootMismatch" }}
{{- end -}}
automountServiceAccountToken: false
{{- /* A Service named dask-* would add DASK_* variables, which Dask reads as configuration. */}}
enableServiceLinks: false
securityContext:
  {{- toYaml $security | nindent 2 }}
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick $own "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "dask-devbuf.containerSettings" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Takes (list $ VARIABLES ENV): the chart's for this Pod as a dict, and the user's as a list. */}}
{{- define "dask-devbuf.env" -}}
{{- $root := first . }}
{{- $variables := index . 1 }}
{{- $own := last . | default list }}
{{- $replaced := dict }}
{{- range $own }}
  {{- $_ := set $replaced .name true }}
{{- end }}
{{- $given := list }}
{{- range $root.Values.env }}
  {{- if not (hasKey $replaced .name) }}
    {{- $given = append $given . }}
  {{- end }}
{{- end }}
{{- $given = concat $given $own }}
{{- /* CuPy and the CUDA driver cache compiled kernels under HOME. */}}
{{- $_ := set $variables "HOME" "/tmp" }}
{{- if $root.Values.tls.enabled }}
  {{- $_ = set $variables "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION" "True" }}
  {{- $_ = set $variables "DASK_DISTRIBUTED__COMM__TLS__CA_FILE" "/tls/ca.crt" }}
  {{- range list "SCHEDULER" "WORKER" "CLIENT" }}
    {{- $_ = set $variables (printf "DASK_DISTRIBUTED__COMM__TLS__%s__CERT" .) "/tls/tls.crt" }}
    {{- $_ = set $variables (printf "DASK_DISTRIBUTED__COMM__TLS__%s__KEY" .) "/tls/tls.key" }}
  {{- end }}
{{- end }}
{{- if $root.Values.ucx.enabled }}
  {{- $_ = set $variables "UCXPY_PROGRESS_MODE" "thread" }}
  {{- $_ = set $variables "UCXPY_ENABLE_PYTHON_FUTURE" "1" }}
{{- end }}
{{- range $given }}
  {{- $_ = unset $variables .name }}
{{- end }}
{{- $entries := list }}
{{- range $name, $value := $variables }}
  {{- /* JSON writes a large number in full, where toString would give it an exponent. */}}
  {{- $entries = append $entries (dict "name" $name "value" (ternary $value (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- concat $entries $given | toYaml }}
{{- end }}

{{- define "dask-devbuf.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if .Values.tls.enabled }}
- {name: tls, mountPath: /tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "dask-devbuf.volumes" -}}
- name: tmp
  emptyDir:
    sizeLimit: 4Gi
{{- if .Values.tls.enabled }}
- name: tls
  secret:
    secretName: {{ include "dask-devbuf.tlsSecret" . | quote }}
    defaultMode: 288 {{- /* 0440 */}}
    {{- /* Naming the keys makes a Secret that lacks one fail at the mount, and say which. */}}
    items:
      {{- range list "ca.crt" "tls.crt" "tls.key" }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- end }}

{{/* Refuses values that would undo the chart's own. Takes (list PATH VALUES OPTIONS VOLUMES). */}}
{{- define "dask-devbuf.checkPod" -}}
{{- $path := first . }}
{{- $own := index . 1 }}
{{- $fixed := index . 2 }}
{{- range $label, $_ := $own.podLabels }}
  {{- if regexMatch "^app.kubernetes.io/(name|instance|component)$" $label }}
    {{- fail (printf "%s.podLabels has %s, by which the chart finds its Pods." $path $label) }}
  {{- end }}
{{- end }}
{{- range $own.extraArgs }}
  {{- if has (regexFind "^[^= ]*" .) $fixed }}
    {{- fail (printf "%s.extraArgs has %s, which the chart sets from its other values." $path (regexFind "^[^= ]*" .)) }}
  {{- end }}
  {{- if regexMatch "^--[a-z-]+ " . }}
    {{- fail (printf "%s.extraArgs has %q as one argument. Join the option and its value with =." $path .) }}
  {{- end }}
{{- end }}
{{- range $own.volumes }}
  {{- if has .name (index $ 3) }}
    {{- fail (printf "%s.volumes has %q, which is the name of one of the chart's own." $path .name) }}
  {{- end }}
{{- end }}
{{- with dig "resources" "limits" "cpu" "" $own }}
  {{- if lt (include "dask-devbuf.cores" . | float64) (include "dask-devbuf.cores" $own.cpu | float64) }}
    {{- fail (printf "%[1]s.resources.limits.cpu=%[2]v is below %[1]s.cpu=%[3]v." $path . $own.cpu) }}
  {{- end }}
{{- end }}
{{- range $kind, $amounts := $own.resources }}
  {{- range $name, $_ := $amounts }}
    {{- if has (print $kind "." $name) (list "requests.cpu" "requests.memory" "limits.memory") }}
      {{- fail (printf "%[1]s.resources.%[2]s.%[3]s comes from %[1]s.%[3]s. Set that." $path $kind $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
