self-hosted-runner:
  labels:
    - debian-12-cgroup-v1
