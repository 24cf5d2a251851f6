{{- if .Values.podMonitor.enabled }}
{{- $metadata := include "dask-devbuf.componentMetadata" (list . "metrics") | fromYaml }}
{{- $_ := merge $metadata.labels (.Values.podMonitor.labels | default dict) -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dask-devbuf.releaseSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
    {{- include "dask-devbuf.workerPorts" (list . "http") | trim | nindent 4 }}
{{- end }}
