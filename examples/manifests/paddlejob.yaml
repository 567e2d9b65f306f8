# Here:         oarlock run paddlejob.yaml
# On a cluster: oarlock run paddlejob.yaml --runtime prod --snapshot
apiVersion: kubeflow.org/v1
kind: PaddleJob
metadata:
  name: line-fit
spec:
  paddleReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: paddle
              image: paddlepaddle/paddle:3.3.0
              command: [python]
              args: [-m, paddle.distributed.launch, fit_paddle.py]
