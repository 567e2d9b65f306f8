# Here:         oarlock run pytorchjob.yaml
# On a cluster: oarlock run pytorchjob.yaml --runtime prod --snapshot
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: line-fit
spec:
  runPolicy:
    backoffLimit: 1
    activeDeadlineSeconds: 600
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch
              command: [python, fit_torch.py]
              args: ["--steps=$(STEPS)"]
              env:
                - name: STEPS
                  value: "100"
    Worker: *replica
