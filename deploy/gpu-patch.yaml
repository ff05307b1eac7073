# One GPU for each replica: kubectl patch deployment pose --patch-file deploy/gpu-patch.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pose
spec:
  selector:
    matchLabels: {app: pose}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # there may be no GPU to spare
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          resources:
            requests: {memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: "1"}
