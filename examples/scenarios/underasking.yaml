# Fourteen tasks each request a tenth of the CPU that they use, so they all land on one machine.
# Rebalancing spreads them out by what they are seen to want, and after a day that is what they are charged.
# Change `observed` to `declared` to see them stay throttled.
until: 2d
settings: {policy: best-fit}
machines:
  - {name: m, count: 4, cpu: 4, memory: 16Gi}
events:
  - at: 0s
    run:
      name: shop
      command: serve
      replicas: 14
      sizing: observed
      resources: {cpu: 0.1, memory: 512Mi}
      spread: {host: "off"}
    behave: {usage: {cpu: 1}}
