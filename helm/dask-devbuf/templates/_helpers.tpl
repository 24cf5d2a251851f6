{{/* Templates named for a component take (list $ COMPONENT). */}}

{{/* The start of every object's name. */}}
{{- define "dask-devbuf.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "dask-devbuf.releaseSelector" -}}
app.kubernetes.io/name: dask-devbuf
app.kubernetes.io/instance: {{ include "dask-devbuf.name" . | quote }}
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
name: {{ printf "%s-%s" (include "dask-devbuf.name" $root) (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "dask-devbuf.componentLabels" . | nindent 2 }}
{{- end }}

{{- define "dask-devbuf.schedulerProtocol" -}}
{{ ternary "tls" "tcp" .Values.tls.enabled }}
{{- end }}

{{- define "dask-devbuf.schedulerAddress" -}}
{{ include "dask-devbuf.schedulerProtocol" . }}://{{ include "dask-devbuf.name" . }}-scheduler.{{ .Release.Namespace }}.svc:8786
{{- end }}

{{/* A size in Mi, Gi or Ti, as a number of MiB. */}}
{{- define "dask-devbuf.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "..$" .)) }}
{{- end }}

{{/* An amount of CPU, such as 2 or 500m, as a number of cores. */}}
{{- define "dask-devbuf.cores" -}}
{{ divf (toString . | trimSuffix "m") (ternary 1000 1 (toString . | hasSuffix "m")) }}
{{- end }}

{{/* Where the certificates come from: existingSecret, certManager or generated. Empty without TLS. */}}
{{- define "dask-devbuf.tlsSource" -}}
{{- with .Values.tls }}
  {{- if not .enabled }}
  {{- else if .existingSecret }}existingSecret
  {{- else if dig "certManager" "enabled" false . }}certManager
  {{- else }}generated
  {{- end }}
{{- end }}
{{- end }}

{{/* cert-manager's has a name of its own, because Helm owns the generated one. */}}
{{- define "dask-devbuf.tlsSecret" -}}
{{- $suffix := ternary "certificate" "tls" (eq (include "dask-devbuf.tlsSource" .) "certManager") -}}
{{ .Values.tls.existingSecret | default (printf "%s-%s" (include "dask-devbuf.name" .) $suffix) }}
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
    {{- $leaf := genSignedCert (include "dask-devbuf.name" .) nil nil 3650 $authority }}
    {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
  {{- end }}
  {{- $_ := set . "devbufCertificates" $data }}
{{- end }}
{{- toYaml .devbufCertificates }}
{{- end }}
