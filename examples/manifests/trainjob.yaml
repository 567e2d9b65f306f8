# Here:         oarlock run trainjob.yaml
# On a cluster: oarlock run trainjob.yaml --runtime prod --snapshot
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: line-fit
spec:
  runtimeRef:
    name: torch-distributed
  activeDeadlineSeconds: 600
  trainer:
    numNodes: 2
    command: [torchrun, fit_torch.py, --steps=100]
