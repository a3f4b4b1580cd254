# A batch job: four tasks each count the primes in their own stretch of numbers.
name: primes
kind: batch
replicas: 4
retries: 2
max_runtime: 5m
resources: {cpu: 0.5, memory: 64Mi}
command:
  - python3
  - -c
  - |
    import math, os
    start = int(os.environ["PACKHORSE_TASK"]) * 25_000
    numbers = range(max(start, 2), start + 25_000)
    primes = [n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1))]
    print(f"{len(primes)} primes from {start} to {numbers[-1]}")
