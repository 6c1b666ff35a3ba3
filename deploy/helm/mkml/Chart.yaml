apiVersion: v2
name: mkml
description: A best-of-N inference server for one model and its fine-tunes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
