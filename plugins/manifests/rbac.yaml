# For `operator = "kubeflow"`, beside the Kubernetes plugin's: kubectl apply -n NAMESPACE -f rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-kubeflow}
rules:
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, paddlejobs]
    verbs: [create, get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-kubeflow}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-kubeflow}
subjects: [{kind: ServiceAccount, name: oarlock}]
