#!/usr/bin/env bash
# A one-node scheduler for tests. It listens on loopback only, and keeps all its state in FOLDER.
#
#   scripts/local_cluster.sh start slurm|condor FOLDER
#   source FOLDER/env.sh
#   scripts/local_cluster.sh stop slurm|condor FOLDER
#
# docs/clusters.md says what each needs.
set -euo pipefail

fail() { echo "error: $*" >&2; exit 2; }

[[ $# == 3 && $1 =~ ^(start|stop)$ && $2 =~ ^(slurm|condor)$ ]] || fail "usage: $0 start|stop slurm|condor FOLDER"
folder=$(realpath --canonicalize-missing "$3")
[[ $folder =~ ^[A-Za-z0-9_./-]{1,80}$ ]] || fail "FOLDER holds sockets, so it needs a short, plain path."
cpus=4  # it claims these whatever the machine has, so that tests can run jobs side by side
export PATH=$PATH:/usr/sbin

wait_for() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    return 1
}

has_ended() { [[ $(ps -o stat= -p "$1") != [^Z]* ]]; }

stop_daemon() {
    [[ -s $folder/$1.pid ]] || return 0
    local pid
    pid=$(<"$folder/$1.pid")
    # After a reboot, the number can be another program's.
    if [[ $(ps -o comm= -p "$pid") == "$1" ]]; then
        kill -s "$2" "$pid"
        wait_for has_ended "$pid"
    fi
    rm -f "$folder/$1.pid"
}

slurm_is_idle() { [[ $(sinfo --noheader --partition=main --format=%t) == idle ]]; }
slurm_is_empty() { [[ -z $(squeue --noheader) ]]; }

start_slurm() {
    local host port
    host=$(hostname --short)
    [[ $(id -u) == 0 ]] || fail "Slurm's daemons need root."
    # With NoInAddrAny, the daemons and srun bind to the address of the host's name.
    [[ $(getent ahostsv4 "$host") == 127.* ]] || fail "The name $host must be a loopback address in /etc/hosts."
    port=$((20000 + RANDOM % 10000))
    mkdir "$folder/state" "$folder/spool"
    cat >"$folder/slurm.conf" <<END
ClusterName=local
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$host NodeAddr=127.0.0.1 CPUs=$cpus RealMemory=16000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END
    # Under cgroup v2, slurmd would need systemd.
    echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
    echo "export SLURM_CONF=$folder/slurm.conf" >"$folder/env.sh"
    export SLURM_CONF=$folder/slurm.conf
    mungekey --create --keyfile="$folder/munge.key"
    # --force: munged otherwise wants every folder above its socket to be open to all.
    munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
        --pid-file="$folder/munged.pid" --log-file="$folder/munged.log" --seed-file="$folder/munged.seed"
    slurmctld
    slurmd
    wait_for slurm_is_idle
}

stop_slurm() {
    export SLURM_CONF=$folder/slurm.conf
    if [[ -s $folder/slurmctld.pid ]] && scancel --user="$(id -un)"; then
        wait_for slurm_is_empty || echo "warning: some jobs have not ended." >&2
    fi
    stop_daemon slurmd TERM
    stop_daemon slurmctld TERM
    stop_daemon munged TERM
}

condor_has_a_slot() { condor_q && [[ -n $(condor_status -af Name) ]]; }

start_condor() {
    local release
    release=$(dirname "$(dirname "$(command -v condor_master)")")
    mkdir "$folder"/{log,spool,execute,lock,run}
    cat >"$folder/condor_config" <<END
RELEASE_DIR = $release
LIBEXEC = $release/libexec/condor
LOCAL_DIR = $folder
LOCK = $folder/lock
RUN = $folder/run
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:$((20000 + RANDOM % 10000))
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
USE_SHARED_PORT = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = \$(USERNAME)@* condor@*
ALLOW_NEGOTIATOR = \$(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = \$(ALLOW_DAEMON)
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
STARTER_HIDE_GPU_DEVICES = False
RUNBENCHMARKS = False
NUM_CPUS = $cpus
MEMORY = 16000
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_1 = 100%
SLOT_TYPE_1_PARTITIONABLE = True
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 5
UPDATE_INTERVAL = 5
PERIODIC_EXPR_INTERVAL = 2
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
# DAGMan otherwise refuses a job folder in /tmp.
DAGMAN_USE_STRICT = 0
END
    echo "export CONDOR_CONFIG=$folder/condor_config" >"$folder/env.sh"
    export CONDOR_CONFIG=$folder/condor_config
    condor_master -pidfile "$folder/condor_master.pid"
    wait_for condor_has_a_slot
}

stop_condor() { stop_daemon condor_master QUIT; }

if [[ $1 == start ]]; then
    [[ $2 == slurm || $(id -u) != 0 ]] || fail "HTCondor runs no jobs for root. Start it as another user."
    mkdir --mode=700 "$folder"
    trap '"stop_$scheduler"; echo "error: $scheduler did not start. Its logs are in $folder." >&2' EXIT
    scheduler=$2
    "start_$2"
    trap - EXIT
    echo "Started. To use it: source $folder/env.sh"
else
    [[ -f $folder/env.sh ]] || fail "$folder holds no local cluster."
    "stop_$2"
fi
