#!/usr/bin/env bash
# This script holds a Slurm cluster of two nodes until its input ends. slurm.py runs it as the first
# process of new namespaces, so all the cluster's processes, mounts and files end with it. Only the
# daemons' logs go to the working folder.
set -euo pipefail

# Replace a file of /etc, for this cluster alone.
override() {
  cat >"$1"
  mount --bind "$1" "/etc/$1"
}
override resolv.conf <<<"nameserver 127.0.0.1"
override nsswitch.conf <<<"hosts: files"
override hosts <<END
127.0.0.1 localhost
127.0.0.11 gpu9
127.0.0.12 gpu10
END
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /dev/shm
mkdir /run/{munge,slurm,slurm/n1,slurm/n2,home,local,gpus}
for gpu in {0..7}; do cp -a /dev/null /run/gpus/$gpu; done

# Loopback is the only interface. A connection to either node's address comes from the other's, as
# it would between two machines.
ip link set lo up
ip address add 127.0.0.11/32 dev lo label lo:11
ip address add 127.0.0.12/32 dev lo label lo:12
ip route replace local 127.0.0.11 dev lo src 127.0.0.12 table local
ip route replace local 127.0.0.12 dev lo src 127.0.0.11 table local

# As at many sites, Slurm's names for the nodes are not their host names.
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=4096 Gres=gpu:8
NodeName=n1 NodeHostname=gpu9 NodeAddr=127.0.0.11 Port=6821
NodeName=n2 NodeHostname=gpu10 NodeAddr=127.0.0.12 Port=6822
PartitionName=all Nodes=ALL Default=YES
END
echo "Name=gpu File=/run/gpus/[0-7]" >/run/slurm/gres.conf

mungekey --keyfile=/run/munge/key
munged --force --origin=127.0.0.1 --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
slurmctld -D &>slurmctld.log &
# Each node has its own host name, its own processes, and its own temporary folder in /run/local.
for node in "n1 gpu9" "n2 gpu10"; do
  unshare --uts --mount --pid --fork --mount-proc bash -c \
    'hostname $1; mount -t tmpfs none /run/local; slurmd -D -N $0 &>$0.log & wait' $node &
done

echo started
read -r || true
