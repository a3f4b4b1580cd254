# A service and a training job ride out an update, the loss of a zone and a restart of the master.
# Play it with: packhorse sim run examples/scenarios/zone-outage.yaml
seed: 1
until: 30m
machines:
  - {name: east, count: 2, cpu: 4, memory: 8Gi, zone: east}
  - {name: west, count: 2, cpu: 4, memory: 8Gi, zone: west}
  - {name: r1-gpu, count: 2, cpu: 64, memory: 512Gi, gpus: 8, gpu_model: A100, zone: west, rack: r1, taints: [gpu]}
  - {name: r2-gpu, count: 3, cpu: 64, memory: 512Gi, gpus: 8, gpu_model: A100, zone: west, rack: r2, taints: [gpu]}
events:
  - at: 0s
    run: {name: web, command: serve, replicas: 3, resources: {cpu: 1, memory: 1Gi}}
    behave: {startup: 5s, shutdown: 1s}
  - at: 1m
    run: {name: train, kind: batch, command: train, replicas: 3, tolerations: [gpu], resources: {cpu: 32, memory: 256Gi, gpu: 8}}
    behave: {runtime: 20m}
  - at: 2m
    run: {name: web, command: serve --new, replicas: 3, resources: {cpu: 1, memory: 1Gi}}
    behave: {startup: 5s, shutdown: 1s}
  - {at: 5m, fail: [east-0, east-1]}
  - {at: 8m, restart_master: true}
  - {at: 10m, run: {name: cache, command: cache, resources: {memory: 12Gi}}}
  - {at: 15m, recover: [east-0, east-1]}
