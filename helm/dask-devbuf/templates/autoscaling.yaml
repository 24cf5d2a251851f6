{{- if include "dask-devbuf.autoscaled" . }}
{{- $groups := include "dask-devbuf.groups" . | fromJsonArray }}
{{- $name := include "dask-devbuf.name" . }}
{{- /* The groups travel in the request, so that changing them does not restart the scheduler. */}}
{{- $described := list }}
{{- range $groups }}
  {{- $most := ternary .autoscaling.maxReplicas .worker.replicas .autoscaling.enabled }}
  {{- $described = append $described (dict "name" .name "resources" .worker.daskResources "workers" (max 1 .worker.gpus) "threads" .worker.threads "most" $most) }}
{{- end }}
{{- $url := printf "http://%s-scaling.%s.svc:8788/pods?groups=%s" $name .Release.Namespace (toJson $described | urlquery) -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "scaling") | nindent 2 }}
spec:
  selector:
    {{- include "dask-devbuf.componentSelector" (list . "scheduler") | nindent 4 }}
  ports:
    - {name: scaling, port: 8788, targetPort: scaling}
{{- range $groups }}
{{- if .autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "dask-devbuf.componentMetadata" (list $ .component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ printf "%s-%s" $name .component | quote }}
  minReplicaCount: {{ int .autoscaling.minReplicas }}
  maxReplicaCount: {{ int .autoscaling.maxReplicas }}
  pollingInterval: 10
  {{- $idle := int (.autoscaling.idleSeconds | default 300) }}
  cooldownPeriod: {{ $idle }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $idle }}
          {{- /* One Pod at a time, so that each has the others to hand its data to. */}}
          policies:
            - {type: Pods, value: 1, periodSeconds: 30}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: {{ quote $url }}
        valueLocation: {{ printf "pods.%s" .name | quote }}
        targetValue: "1"
{{- end }}
{{- end }}
{{- end }}
