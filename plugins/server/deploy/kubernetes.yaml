# An Oarlock server that runs jobs in its own namespace. Name your image below, and then:
#   kubectl -n NAMESPACE apply -f kubernetes.yaml
#   kubectl -n NAMESPACE logs oarlock-0      # the administrator's token, shown once
# For nodes, placement, Volcano or Kubeflow's operator, add those plugins' permissions.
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
  # To copy files to and from pods. Without this rule, outputs need an output_claim.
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
apiVersion: v1
kind: ConfigMap
metadata: {name: oarlock}
data:
  host.toml: |
    default_runtime = "cluster"

    [runtimes.cluster]
    type = "kubernetes"
    in_cluster = true
    gang_scheduler = "none"   # the others need more permissions

    [options.server]
    host = "0.0.0.0"
    names = ["oarlock"]   # add the name in your Ingress, which should also do TLS
    private_claims = ["home-oarlock-0"]
---
apiVersion: v1
kind: Service
metadata: {name: oarlock}
spec:
  # No job can have a label under oarlock/, so none can pose as the server and collect tokens.
  selector: {oarlock/server: oarlock}
  ports: [{name: http, port: 8470}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: oarlock}
spec:
  replicas: 1 # the store is one SQLite file
  serviceName: oarlock
  selector:
    matchLabels: {oarlock/server: oarlock}
  template:
    metadata:
      labels: {oarlock/server: oarlock, app.kubernetes.io/name: oarlock}
    spec:
      serviceAccountName: oarlock
      enableServiceLinks: false # or the Service would set variables named OARLOCK_*
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example/oarlock:0.1.0
          args: [serve, --config, /etc/oarlock/host.toml]
          ports: [{name: http, containerPort: 8470}]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/oarlock}
            - {name: config, mountPath: /etc/oarlock, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: oarlock}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        # Block storage, as SQLite needs. See private_claims above: it holds the tokens.
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 20Gi}
