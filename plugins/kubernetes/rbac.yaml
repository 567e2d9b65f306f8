# All that Oarlock needs in its namespace: kubectl apply -n NAMESPACE -f rbac.yaml
# To use your own identity instead of this service account, name it in the binding.
apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # To copy files to and from pods, and for `exec`, `stack` and `top`.
  # Without this rule, outputs need an output_claim.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # Only for `run -i` on a terminal.
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, list, watch, patch, deletecollection]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Only so that `submit` can refuse a gang that is larger than the whole quota.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  # Only for frameworks whose replicas share a secret. Other jobs run without this rule.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, delete]
  # Only for gang_scheduler = "kueue".
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues]
    verbs: [get, list]
  # Only for gang_scheduler = "coscheduling".
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, get, list, watch, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock}
subjects: [{kind: ServiceAccount, name: oarlock}]
---
# Optional, for placement and `oarlock nodes`. It shows all pods, so it is not bound here:
#   kubectl create clusterrolebinding oarlock-nodes --clusterrole oarlock-nodes \
#     --serviceaccount NAMESPACE:oarlock
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-nodes}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
