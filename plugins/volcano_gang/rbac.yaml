# What Volcano gangs need beyond the Kubernetes plugin's rbac.yaml:
#   kubectl apply -n NAMESPACE -f rbac.yaml
#   kubectl create clusterrolebinding oarlock-volcano --clusterrole oarlock-volcano \
#     --serviceaccount NAMESPACE:oarlock
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-volcano}
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [bus.volcano.sh]
    resources: [commands]
    verbs: [create, get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-volcano}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-volcano}
subjects: [{kind: ServiceAccount, name: oarlock}]
---
# Queues belong to no namespace. If an administrator makes them all, get, list and watch are enough.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-volcano}
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [get, list, watch, create, patch, delete]
  # Optional: `doctor` and `extender config` read the scheduler's settings.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [volcano-scheduler-configmap]
    verbs: [get]
