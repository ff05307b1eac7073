# Replicas of the model "pose". Callers use tensorferry.Client("pose:7070"), and get the same Secret
# as TENSORFERRY_KEY. Make it first:
#     kubectl create secret generic pose-key --from-literal=key="$(openssl rand -hex 32)"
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
          args:
            - serve
            - /models
            - --host=0.0.0.0
            - --port=7070
            # A file, not a variable, so that a changed Secret takes effect without a restart.
            - --key-file=/keys/key
            - --set=metrics_address=http://0.0.0.0:8082
          ports:
            - {name: calls, containerPort: 7070}
            - {name: metrics, containerPort: 8082}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}  # torch's threads follow this CPU limit
          startupProbe:
            httpGet: {path: /v2/health/ready, port: calls}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: calls}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe:  # the server replaces a dead or hung worker by itself
            httpGet: {path: /v2/health/live, port: calls}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # until the Service sends the pod no new connections
              exec:
                command: [sleep, "15"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: key, mountPath: /keys, readOnly: true}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: key, secret: {secretName: pose-key}}
---
# It spreads connections. The server ends each after a minute, so new pods get their share.
apiVersion: v1
kind: Service
metadata:
  name: pose
spec:
  selector: {app: pose}
  ports:
    - {name: calls, port: 7070, targetPort: calls, appProtocol: tcp}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pose
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pose}
  minReplicas: 2
  maxReplicas: 10
  metrics:  # the one that asks for more pods wins
    # It needs Prometheus and an adapter for custom metrics; see docs/recipes/containers.md.
    - type: Pods
      pods:
        metric: {name: tensorferry_queued_requests}
        target: {type: AverageValue, averageValue: "2"}
    # An empty queue does not show that fewer pods would do.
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
# A second guard, beside the key. It does nothing unless the cluster's network plugin enforces it.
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
        - port: calls
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: metrics
