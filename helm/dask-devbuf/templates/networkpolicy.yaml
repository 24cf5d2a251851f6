{{- if .Values.networkPolicy.enabled }}
{{- $labelled := dict "podSelector" (dict "matchLabels" (dict "dask-devbuf/client-of" (include "dask-devbuf.name" .))) }}
{{- $clients := prepend (.Values.networkPolicy.clients | default list) $labelled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dask-devbuf.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Every port, since nannies and UCX choose theirs at random. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "dask-devbuf.releaseSelector" . | nindent 14 }}
    - from:
        {{- toYaml $clients | nindent 8 }}
      ports:
        - port: comm
        {{- /* Actors need the workers' ports, but under UCX those ask for no certificate. */}}
        {{- if not .Values.ucx.enabled }}
        {{- include "dask-devbuf.workerPorts" (list . "comm") | trim | nindent 8 }}
        {{- end }}
    {{- if ne .Values.scheduler.service.type "ClusterIP" }}
    {{- /* Outside traffic arrives with a node's address, so TLS alone decides who gets in. */}}
    - ports:
        - port: comm
    {{- end }}
    {{- if include "dask-devbuf.autoscaled" . }}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ dig "kedaNamespace" "keda" (.Values.autoscaling | default dict) | quote }}
      ports:
        - port: scaling
    {{- end }}
    {{- with .Values.networkPolicy.monitors }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: http
        {{- include "dask-devbuf.workerPorts" (list $ "http") | trim | nindent 8 }}
    {{- end }}
{{- end }}
