# Lets migd follow the ConfigMap of MIGD_CONFIGMAP=gpu-operator/mig-layouts with kubelet's own credentials.
# For another ConfigMap, change `resourceNames` and both namespaces. Nothing else that migd does needs a grant.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: migd-layouts
  namespace: gpu-operator
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [mig-layouts]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: migd-layouts
  namespace: gpu-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: migd-layouts
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
