#!/bin/bash
# Runs a command as a rootless container would: on overlayfs, in its own user, PID and mount namespaces.
set -eu
if [ "$1" != --unshared ]; then
    exec unshare --mount bash "$0" --unshared "$@"
fi
shift
layers=$(mktemp -d -p /run)
mkdir "$layers"/{upper,work,root}
mount -t overlay overlay -o "lowerdir=/,upperdir=$layers/upper,workdir=$layers/work" "$layers/root"
cd "$layers/root"
mkdir -p gpu host run/gpu-watchdogd
for folder in dev proc run/gpu-watchdogd; do
    mount --rbind "/$folder" "$folder"
done
mount --bind /opt/gpu gpu
pivot_root . host
umount --lazy /host
export GPU_WATCHDOGD_SIM_DIR=/gpu
# The shell is the container's PID 1. It outlives the command, and adopts its orphans.
exec setpriv --reuid worker --regid worker --clear-groups \
    unshare --map-root-user --pid --fork --mount-proc bash -c '"$@"; while sleep 1; do :; done' init "$@"
