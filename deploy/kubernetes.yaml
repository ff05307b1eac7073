# Replicas of the model "pose". Callers use tensorferry.Client("pose:7070").
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pose
spec:
  selector:
    matchLabels: {app: pose}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: pose}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8082"
    spec:
      automountServiceAccountToken: false
      # Covers the preStop sleep, and then up to 35 s for calls in flight.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: pose:1.0
          # One worker for each pod, or a healthy worker could answer the probes for a lost one.
          args:
            - serve
            - /models
            - --port=7070
            - --set=grpc_inference_address=0.0.0.0
            - --set=metrics_address=http://0.0.0.0:8082
            # Each replica would make keys of its own. The NetworkPolicy guards the port instead.
            - --set=disable_token_authorization=true
            # gRPC resolves a name again only when a connection ends, so this finds new replicas.
            - --set=grpc_inference_max_connection_age_ms=60000
            # Callers then send their tensors straight to the worker. One port for each worker.
            - --direct-ports=7100
            # Shared memory helps only callers inside this container, and there are none.
            - --no-shared-memory
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: direct, containerPort: 7100}
            - {name: metrics, containerPort: 8082}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}  # torch's threads follow this CPU limit
          # A probe waits in the model's queue, so its timeout has to allow for a full queue.
          startupProbe:
            exec:
              command: [tensorferry, health, pose, --address=localhost:7070, --timeout=10]
            timeoutSeconds: 15
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            exec:
              command: [tensorferry, health, pose, --address=localhost:7070, --timeout=10]
            timeoutSeconds: 15
            periodSeconds: 10
            failureThreshold: 2
          livenessProbe:
            exec:
              command: [tensorferry, health, pose, --address=localhost:7070, --timeout=30]
            timeoutSeconds: 35
            periodSeconds: 30
            failureThreshold: 4
          lifecycle:
            preStop:  # until the pod has left DNS
              exec:
                command: [sleep, "15"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
# Headless, so that DNS lists every ready pod. One virtual IP would pin a client to one pod.
apiVersion: v1
kind: Service
metadata:
  name: pose
spec:
  clusterIP: None
  selector: {app: pose}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pose
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pose}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pose
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pose}
---
# The only access control here. It does nothing unless the cluster's network plugin enforces it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pose
spec:
  podSelector:
    matchLabels: {app: pose}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {calls-pose: "true"}
      ports:
        - port: grpc
        - port: direct
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: metrics
