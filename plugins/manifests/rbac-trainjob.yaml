# To read the runtimes that TrainJobs name: kubectl apply -n NAMESPACE -f rbac-trainjob.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-training-runtimes}
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-training-runtimes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-training-runtimes}
subjects: [{kind: ServiceAccount, name: oarlock}]
---
# It reaches beyond the namespace, so it is not bound here:
#   kubectl create clusterrolebinding oarlock-training-runtimes \
#     --clusterrole oarlock-training-runtimes --serviceaccount NAMESPACE:oarlock
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-training-runtimes}
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes]
    verbs: [get]
