{{/* What the scheduler, the workers and the tests have in common. */}}

{{- define "dask-devbuf.podMetadata" -}}
{{- $root := first . }}
{{- $annotations := deepCopy ((get $root.Values (last .)).podAnnotations | default dict) }}
{{- if and $root.Values.tls.enabled (not $root.Values.tls.existingSecret) }}
  {{- $_ := set $annotations "checksum/tls" (include "dask-devbuf.certificates" $root | sha256sum) }}
{{- end -}}
labels:
  {{- include "dask-devbuf.componentSelector" . | nindent 2 }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT), and places the Pod as that component's values say. */}}
{{- define "dask-devbuf.podSettings" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
{{- /* A Service named dask-* would add DASK_* variables, which Dask reads as configuration. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (get $values (last .)) "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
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

{{/* Takes (list $ VARIABLES), a dict to which the common ones and the user's are added. */}}
{{- define "dask-devbuf.env" -}}
{{- $root := first . }}
{{- $variables := last . }}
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
  {{- $_ = set $variables "UCX_CMA_MEMORY_INVALIDATE" "y" }}
{{- end }}
{{- range $root.Values.env }}
  {{- $_ = unset $variables .name }}
{{- end }}
{{- $entries := list }}
{{- range $name, $value := $variables }}
  {{- /* JSON writes a large number in full, where toString would give it an exponent. */}}
  {{- $entries = append $entries (dict "name" $name "value" (ternary $value (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- concat $entries ($root.Values.env | default list) | toYaml }}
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
