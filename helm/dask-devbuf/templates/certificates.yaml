{{- if eq (include "dask-devbuf.tlsSource" .) "certManager" }}
{{- $name := include "dask-devbuf.name" . -}}
{{- /* Dask trusts all that an authority has signed, so each release has one of its own. */ -}}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "authority") | nindent 2 }}
spec:
  isCA: true
  commonName: dask-devbuf authority
  secretName: {{ printf "%s-authority" $name | quote }}
  duration: 87600h
  {{- /* With the same key, a renewed authority still vouches for the certificates in use. */}}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef:
    name: {{ printf "%s-self-signed" $name | quote }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "authority") | nindent 2 }}
spec:
  ca:
    secretName: {{ printf "%s-authority" $name | quote }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "dask-devbuf.componentMetadata" (list . "certificate") | nindent 2 }}
spec:
  commonName: {{ quote $name }}
  secretName: {{ include "dask-devbuf.tlsSecret" . | quote }}
  duration: {{ .Values.tls.certManager.duration | default "2160h" }}
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    name: {{ printf "%s-authority" $name | quote }}
{{- end }}
