{{/* Templates named for a component take (list $ COMPONENT). */}}

{{- define "dask-devbuf.releaseSelector" -}}
app.kubernetes.io/name: dask-devbuf
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Pods carry only these, so that a new chart version alone restarts nothing. */}}
{{- define "dask-devbuf.componentSelector" -}}
{{ include "dask-devbuf.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "dask-devbuf.componentLabels" -}}
{{- $root := first . -}}
{{ include "dask-devbuf.componentSelector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service | quote }}
{{- end }}

{{- define "dask-devbuf.componentMetadata" -}}
{{- $root := first . -}}
name: {{ printf "%s-%s" $root.Release.Name (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "dask-devbuf.componentLabels" . | nindent 2 }}
{{- end }}

{{- define "dask-devbuf.schedulerProtocol" -}}
{{ ternary "tls" "tcp" .Values.tls.enabled }}
{{- end }}

{{- define "dask-devbuf.schedulerAddress" -}}
{{ include "dask-devbuf.schedulerProtocol" . }}://{{ .Release.Name }}-scheduler.{{ .Release.Namespace }}.svc:8786
{{- end }}

{{/* A size in Mi, Gi or Ti, as a number of MiB. */}}
{{- define "dask-devbuf.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "..$" .)) }}
{{- end }}

{{/* The names of a worker Pod's ports that begin with a prefix. Takes (list $ PREFIX). */}}
{{- define "dask-devbuf.workerPorts" -}}
{{- $prefix := last . }}
{{- range until (int (max 1 (first .).Values.worker.gpus)) }}
- port: {{ $prefix }}-{{ . }}
{{- end }}
{{- end }}

{{- define "dask-devbuf.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" .Release.Name) }}
{{- end }}

{{/*
The data of the generated Secret: what the cluster already holds, or else new certificates.
The authority's key is dropped, so nothing else can ever be signed with it. The result is cached
in the root context because the Secret and the Pods' checksums must see the same one.
*/}}
{{- define "dask-devbuf.certificates" -}}
{{- if not .devbufCertificates }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace (include "dask-devbuf.tlsSecret" .)).data }}
  {{- if not $data }}
    {{- $authority := genCA "dask-devbuf authority" 3650 }}
    {{- $leaf := genSignedCert .Release.Name nil nil 3650 $authority }}
    {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
  {{- end }}
  {{- $_ := set . "devbufCertificates" $data }}
{{- end }}
{{- toYaml .devbufCertificates }}
{{- end }}
