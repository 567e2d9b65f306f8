# Here:         oarlock run job.yaml
# On a cluster: oarlock run job.yaml --runtime prod --snapshot
apiVersion: batch/v1
kind: Job
metadata:
  name: line-fit
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      subdomain: line-fit
      restartPolicy: Never
      containers:
        - name: trainer
          image: pytorch/pytorch
          command: [sh, -c, "RANK=$JOB_COMPLETION_INDEX exec python fit_torch.py --steps=100"]
          env:
            - {name: MASTER_ADDR, value: line-fit-0.line-fit}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
