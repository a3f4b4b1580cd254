# What `python -m benchmarks.real_cluster` puts on its fake nodes.
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 1000}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: kata}, handler: kata, overhead: {podFixed: {cpu: 250m, memory: 120Mi}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: exporter, namespace: kube-system}
spec:
  selector: {matchLabels: {app: exporter}}
  template:
    metadata: {labels: {app: exporter}}
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      containers: [{name: c, image: x, ports: [{containerPort: 9100}], resources: {requests: {cpu: 100m, memory: 100M}}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: device-plugin, namespace: kube-system}
spec:
  selector: {matchLabels: {app: device-plugin}}
  template:
    metadata: {labels: {app: device-plugin}}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [gpu]}]}]
      containers: [{name: c, image: x, resources: {requests: {cpu: 50m, memory: 64Mi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 6
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      priorityClassName: high
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app: web}}
          matchLabelKeys: [pod-template-hash]
      initContainers:
        - {name: proxy, image: x, restartPolicy: Always, resources: {requests: {cpu: 100m, memory: 64Mi}}}
        - {name: migrate, image: x, resources: {requests: {cpu: 700m, memory: 128Mi}}}
      containers:
        - {name: c, image: x, env: [{name: PASSWORD, value: hunter2}], resources: {requests: {cpu: 0.5, memory: 1.2Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}
      containers: [{name: c, image: x, resources: {limits: {cpu: 1, memory: 4Gi, ephemeral-storage: 10Gi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sandboxed, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: sandboxed}}
  template:
    metadata: {labels: {app: sandboxed}}
    spec:
      runtimeClassName: kata
      nodeSelector: {pool: general}
      containers: [{name: c, image: x, resources: {limits: {cpu: 200m, memory: 1e8, example.com/dongle: 1}}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 3
  completions: 3
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers: [{name: c, image: x, resources: {requests: {cpu: 2, memory: 8Gi}, limits: {nvidia.com/gpu: 2}}}]
---
{apiVersion: v1, kind: Pod, metadata: {name: done}, spec: {restartPolicy: Never, containers: [{name: c, image: x, resources: {requests: {cpu: 1}}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: debug.1}, spec: {containers: [{name: c, image: x}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: etcd-control, namespace: kube-system, annotations: {kubernetes.io/config.mirror: x}}
spec: {nodeName: control, containers: [{name: c, image: x, resources: {requests: {cpu: 100m, memory: 100Mi}}}]}
