# Here:         oarlock run rayjob.yaml
# On a cluster: oarlock run rayjob.yaml --runtime prod --snapshot
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: line-fit
spec:
  entrypoint: python fit_ray.py
  activeDeadlineSeconds: 600
  runtimeEnvYAML: |
    env_vars:
      STEPS: "30"
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "1", include-dashboard: "false"}
      template: &template
        spec:
          containers:
            - name: ray
              image: rayproject/ray
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        rayStartParams: {num-cpus: "1"}
        template: *template
