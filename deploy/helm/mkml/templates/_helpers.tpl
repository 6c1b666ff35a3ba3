{{- define "mkml.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: mkml
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The labels by which `mkml submit --onto` and `mkml promote` find a base's pods. */}}
{{- define "mkml.selector" -}}
app.kubernetes.io/managed-by: mkml
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "mkml.submission" -}}
{{- $keys := deepCopy (.Values.submission | default dict) }}
{{- $isFile := kindIs "string" $keys }}
{{- if $isFile }}
{{- $keys = fromJson $keys }}
{{- end }}
{{- range list "revision" "base" "tokenizer_pattern" "profile" }}
{{- if and $.Values.model (get $keys .) }}
{{- fail (printf "submission.%s cannot take effect, since `model` is quantized already. Give it to `mkml quantize`" .) }}
{{- end }}
{{- end }}
{{- if $isFile }}
{{- .Values.submission }}
{{- else }}
{{- $repo := $keys.model_repo | default .Values.model | required "give submission.model_repo, or model" }}
{{- set $keys "model_repo" $repo | toJson }}
{{- end }}
{{- end }}

{{/* Kubernetes expands $(…) in arguments and variables. Go would print a large number with an exponent. */}}
{{- define "mkml.literal" -}}
{{- ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote }}
{{- end }}

{{- define "mkml.folder" -}}
{{- trimSuffix "/" (required "maxLoras needs a store" .Values.store) }}/{{ .Release.Name }}
{{- end }}

{{- define "mkml.env" -}}
{{- $env := dict "HOME" "/cache" "TMPDIR" "/cache" "MKML_CACHE" "/cache" "MKML_LOG_FORMAT" "json" "MKML_CHECK_TEMPLATES" "true" }}
{{- $_ := set $env "MKML_DEVICE" .Values.device }}
{{- $_ = set $env "MKML_SUBMISSION_ID" .Release.Name }}
{{- if .Values.store }}
{{- $_ = set $env "MKML_NAME_STORE" (include "mkml.folder" .) }}
{{- end }}
{{- if or .Values.maxLoras (and .Values.store (or .Values.env.MKML_LORA_MODULES .Values.env.MKML_LORA_STORE)) }}
{{- $_ = set $env "MKML_BATTLE_LOG" (printf "%s/battles/" (include "mkml.folder" .)) }}
{{- end }}
{{- if .Values.apiKeySecret }}
{{- $_ = set $env "MKML_REQUIRE_AUTH" "true" }}
{{- end }}
{{- /* The container's arguments win over these variables. */}}
{{- $overruled := list "MKML_HOST" "MKML_PORT" "MKML_SUBMISSION" }}
{{- if .Values.maxLoras }}
{{- $overruled = concat $overruled (list "MKML_LORA_STORE" "MKML_MAX_LORAS" "MKML_MAX_LORA_RANK") }}
{{- end }}
{{- range $name, $value := .Values.env }}
{{- if has $name $overruled }}
{{- fail (printf "env.%s cannot take effect, since the chart sets that flag" $name) }}
{{- end }}
{{- $isSecret := and (regexMatch "(?i)(^|_)(KEY|KEY_ID|KEY_BASE64|TOKEN|SECRET|PASSWORD)$" $name) (not (hasSuffix "_KMS_KEY_ID" $name)) }}
{{- if or $isSecret (regexMatch "://[^/ ]*@" (toString $value)) }}
{{- fail (printf "env.%s holds a secret. Put it in one of `secrets`" $name) }}
{{- end }}
{{- if eq $name "MKML_DEVICE" }}
{{- fail "set `device`, which also decides whether a pod gets a GPU, in place of env.MKML_DEVICE" }}
{{- end }}
{{- $_ = set $env $name $value }}
{{- end }}
{{- range $name, $value := $env }}
- {name: {{ quote $name }}, value: {{ include "mkml.literal" $value }}}
{{- end }}
{{- end }}
