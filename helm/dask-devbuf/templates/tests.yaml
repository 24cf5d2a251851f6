{{- $address := include "dask-devbuf.schedulerAddress" . }}
{{- range $order, $arguments := list (list "doctor" $address) (list "demo" "--scheduler" $address) }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "dask-devbuf.componentMetadata" (list $ (first $arguments)) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: {{ quote $order }}
    {{- /* The Pod outlives the test, so that its log can be read. */}}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "dask-devbuf.podSettings" (list $ "scheduler") | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 600
  containers:
    - name: {{ first $arguments }}
      {{- include "dask-devbuf.containerSettings" $ | nindent 6 }}
      command:
        {{- concat (list "dask" "devbuf") $arguments | toYaml | nindent 8 }}
      env:
        {{- include "dask-devbuf.env" (list $ dict) | nindent 8 }}
      resources:
        requests: {cpu: 250m, memory: 512Mi}
        limits: {memory: 2Gi}
      volumeMounts:
        {{- include "dask-devbuf.volumeMounts" $ | nindent 8 }}
  volumes:
    {{- include "dask-devbuf.volumes" $ | nindent 4 }}
{{- end }}
