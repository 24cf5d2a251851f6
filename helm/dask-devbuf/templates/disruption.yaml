{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if $budget.enabled }}
{{- $allowed := dict }}
{{- range include "dask-devbuf.groups" . | fromJsonArray }}
  {{- $_ := set $allowed .component 1 }}
{{- end }}
{{- /* All work and data go with the scheduler. */}}
{{- if dig "protectScheduler" true $budget }}
  {{- $_ := set $allowed "scheduler" 0 }}
{{- end }}
{{- range $component, $count := $allowed }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "dask-devbuf.componentMetadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "dask-devbuf.componentSelector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
