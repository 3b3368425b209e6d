# The daemon on each GPU node, from daemon.Dockerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-watchdogd
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-watchdogd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-watchdogd}
    spec:
      hostPID: true
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - operator: Exists
      containers:
        - name: daemon
          image: gpu-watchdogd  # name your registry's copy
          args: [run, --dry-run]  # drop --dry-run to let it act
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          securityContext: {privileged: true}
          # No limits: a throttled daemon would be late.
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-watchdogd}  # writable, to close a config that has URLs
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: state, mountPath: /var/lib/gpu-watchdogd}
            - {name: sockets, mountPath: /run/gpu-watchdogd}
            - {name: pods, mountPath: /var/log/pods, readOnly: true}  # for their names
      volumes:
        - {name: config, hostPath: {path: /etc/gpu-watchdogd, type: DirectoryOrCreate}}
        - {name: users, hostPath: {path: /etc/passwd, type: File}}
        - {name: state, hostPath: {path: /var/lib/gpu-watchdogd, type: DirectoryOrCreate}}
        - {name: sockets, hostPath: {path: /run/gpu-watchdogd, type: DirectoryOrCreate}}
        - {name: pods, hostPath: {path: /var/log/pods, type: DirectoryOrCreate}}
