# A server in a container, under `exec`. The host runs the daemon, whose sockets are mounted below.
services:
  server:
    container_name: my-server  # by which the config selects it
    restart: on-failure
    oom_score_adj: -500  # protection does not bind the kernel's OOM killer
    build:
      context: ../..
      dockerfile: docs/container/Dockerfile
      args:
        PACKAGE: .
    entrypoint: [gpu-watchdogd, exec, --need, 24G, --limit, 32G, --]
    # While the daemon only observes, no limit binds. Add --gpu-memory-utilization with the limit over the host's RAM,
    # or for SGLang --mem-fraction-static with 85% of the limit over what is available as it starts.
    command: [vllm, serve, Qwen/Qwen3-0.6B]
    ports: ["127.0.0.1:8000:8000"]
    ipc: host
    volumes:
      - /run/gpu-watchdogd:/run/gpu-watchdogd:ro
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
