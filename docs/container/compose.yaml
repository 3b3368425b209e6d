# A server in a container, under `exec`. The host runs the daemon, whose sockets are mounted below.
services:
  server:
    container_name: my-server  # by which the config selects it
    restart: on-failure
    build:
      context: ../..
      dockerfile: docs/container/Dockerfile
      args:
        PACKAGE: .
    entrypoint: [gpu-watchdogd, exec, --need, 24G, --limit, 32G, --]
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
