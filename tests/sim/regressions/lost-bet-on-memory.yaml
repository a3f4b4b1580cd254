# web is charged the little that it has used, and then takes what it requested. Both tasks keep within their requests.
until: 30m
machines: [{name: a, cpu: 4, memory: 8Gi}]
events:
  - at: 0s
    run: {name: web, command: x, priority: 250, resources: {memory: 6Gi}, observe: {history: 1m}}
    behave: {usage: {memory: 500Mi}}
  - {at: 20m, run: {name: db, command: x, stateful: true, resources: {memory: 6Gi}}, behave: {usage: {memory: 5Gi}}}
  - {at: 22m, job: web, behave: {usage: {memory: 5Gi}}}
  - {at: 25m, stop: web}
  - {at: 25m, stop: db}
