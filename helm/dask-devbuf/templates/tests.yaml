{{- $address := include "dask-devbuf.schedulerAddress" . }}
{{- /*
Helm 3's --wait returns while one Pod of each group is still missing, and an autoscaled cluster has
no worker until there is a task.
*/}}
{{- $wait := list "python" "-c" "import sys, distributed; client = distributed.Client(sys.argv[1], timeout=300); client.submit(int).result(); client.wait_for_workers(int(sys.argv[2]))" }}
{{- $wait = concat $wait (list $address (max 1 (include "dask-devbuf.leastWorkers" .) | toString)) }}
{{- range $order, $arguments := list (list "doctor" $address) (list "demo" "--scheduler" $address) }}
{{- $metadata := include "dask-devbuf.componentMetadata" (list $ (first $arguments)) | fromYaml }}
{{- $_ := merge $metadata.labels ($.Values.scheduler.podLabels | default dict) }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- toYaml $metadata | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: {{ quote $order }}
    {{- /* The Pod outlives the test, so that its log can be read. */}}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "dask-devbuf.podSettings" (list $ $.Values.scheduler) | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 600
  {{- if not $order }}
  initContainers:
    {{- include "dask-devbuf.testContainer" (list $ "wait" $wait) | nindent 4 }}
  {{- end }}
  containers:
    {{- include "dask-devbuf.testContainer" (list $ (first $arguments) (concat (list "dask" "devbuf") $arguments)) | nindent 4 }}
  volumes:
    {{- include "dask-devbuf.volumes" $ | nindent 4 }}
{{- end }}

{{/* Takes (list $ NAME COMMAND). */}}
{{- define "dask-devbuf.testContainer" -}}
- name: {{ index . 1 }}
  {{- include "dask-devbuf.containerSettings" (first .) | nindent 2 }}
  command:
    {{- last . | toYaml | nindent 4 }}
  env:
    {{- include "dask-devbuf.env" (list (first .) dict list) | nindent 4 }}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  volumeMounts:
    {{- include "dask-devbuf.volumeMounts" (first .) | nindent 4 }}
{{- end }}
