# Here:         oarlock run mpijob.yaml
# On a cluster: oarlock run mpijob.yaml --runtime prod --snapshot
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: line-fit
spec:
  slotsPerWorker: 1
  runPolicy:
    backoffLimit: 0
    activeDeadlineSeconds: 600
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          containers:
            - name: launcher
              image: &image your-image-with-mpi4py
              command: [mpirun, -n, "2", python, fit_mpi.py, --steps=100]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: *image
              command: [/usr/sbin/sshd, -De]
