{{- if eq (include "dask-devbuf.tlsSource" .) "generated" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- include "dask-devbuf.certificates" . | nindent 2 }}
{{- end }}
