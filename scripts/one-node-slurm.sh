#!/usr/bin/env bash
# Run a command against a throwaway one-node Slurm, from Debian's slurm-wlm, munge and iproute2:
#   sudo scripts/one-node-slurm.sh COMMAND [ARGUMENT...]
# Slurm's daemons listen on every address, so they get a network namespace that has only loopback.
# They also get a process namespace, so none outlives the command.
set -euo pipefail

if [ "${1-}" != --inside ]; then
  exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" --inside "$@"
fi
shift

ip link set lo up
# Slurm's getaddrinfo call resolves nothing, not even 127.0.0.1, while that is the only address.
ip address add 127.0.0.2/8 dev lo
hostname localhost
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
# Snakemake drops $SLURM_CONF before it calls srun. Only this namespace sees the mount.
mount --bind "$state" /etc/slurm

cat >"$state/slurm.conf" <<CONF
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MinJobAge=3600
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
  --pid-file "$state/munge.pid" --log-file "$state/munge.log" --seed-file "$state/munge.seed"
slurmctld
slurmd -N localhost

for _ in $(seq 30); do
  if [ "$(sinfo --noheader --format %t)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
echo "Slurm did not come up:" >&2
tail "$state"/slurm*.log >&2
exit 1
