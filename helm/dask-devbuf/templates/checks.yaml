{{- /* Conflicts between values, which the schema could refuse but not explain. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- fail (printf "The release name %q goes into a Service's name, so it must begin with a letter and have no dots." .Release.Name) }}
{{- end }}
{{- with .Values }}
  {{- if and (ne .scheduler.service.type "ClusterIP") (not .tls.enabled) }}
    {{- fail (printf "scheduler.service.type=%s with tls.enabled=false would let anyone who reaches the scheduler run code on the cluster. Enable TLS, or keep ClusterIP and use kubectl port-forward." .scheduler.service.type) }}
  {{- end }}
  {{- if and .tls.existingSecret (not .tls.enabled) }}
    {{- fail "tls.existingSecret is set but tls.enabled=false, so nothing would be encrypted. Enable TLS, or clear the name." }}
  {{- end }}
  {{- if and (eq .plugin.backend "cuda") (not .worker.gpus) }}
    {{- fail "plugin.backend=cuda needs a GPU but worker.gpus=0. Set plugin.backend=host, as values-cpu.yaml does." }}
  {{- end }}
  {{- if and .ucx.rdmaResource (not .ucx.enabled) }}
    {{- fail "ucx.rdmaResource is set but ucx.enabled=false, and only UCX can use RDMA. Enable UCX, or clear the name." }}
  {{- end }}
  {{- if and (eq .plugin.backend "cuda") (eq .plugin.route "direct") (not .ucx.enabled) }}
    {{- fail "plugin.route=direct needs ucx.enabled=true, because TCP cannot carry GPU memory. Enable UCX, or set plugin.route=auto." }}
  {{- end }}
  {{- if and .podMonitor.enabled .networkPolicy.enabled (not .networkPolicy.monitors) }}
    {{- fail "podMonitor.enabled=true but networkPolicy.monitors is empty, so every scrape would be blocked. List Prometheus there, as values-opt-ins.yaml does." }}
  {{- end }}
{{- end }}
