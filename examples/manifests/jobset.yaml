# Here:         oarlock run jobset.yaml
# On a cluster: oarlock run jobset.yaml --runtime prod --snapshot
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: line-fit
spec:
  coordinator: {replicatedJob: workers}
  failurePolicy: {maxRestarts: 1}
  replicatedJobs:
    - name: workers
      replicas: 2
      template:
        spec:
          backoffLimit: 0
          activeDeadlineSeconds: 600
          template:
            spec:
              containers:
                - name: trainer
                  image: pytorch/pytorch
                  command: [python, fit_torch.py, --steps=100]
                  env:
                    - name: MASTER_ADDR
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/coordinator']
                    - name: RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/job-index']
                    - name: WORLD_SIZE
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/replicatedjob-replicas']
                    - {name: MASTER_PORT, value: "29500"}
