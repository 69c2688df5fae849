"""Servers that replicate: a PostgreSQL primary with its standby, and the nodes of Galera."""

import os
import re
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pymysql

from tests.support.servers import MariaDB, NotInstalled, Postgres, connect, execute, find
from tests.support.waiting import until


class Primary(Postgres):
    def __init__(self):
        # Or a kill would leave files in /dev/shm.
        super().__init__("--dynamic_shared_memory_type=mmap")

    def wait_for_standby(self):
        """From now on, no commit returns before the standby has it on disk."""
        execute(self.url, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        execute(self.url, "SELECT pg_reload_conf()")
        until(
            lambda: execute(self.url, "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
        )

    def kill(self):
        """SIGKILL every process of it, as a power cut would end them."""
        ipcrm = find("ipcrm", package="util-linux")
        segment = (self.data / "postmaster.pid").read_text().splitlines()[6].split()[1]
        _kill_with_descendants(self.process.pid)
        self._wait()
        subprocess.run([ipcrm, "--shmem-id", segment], check=True)


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _initialise(self):
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        backup = self._program.with_name("pg_basebackup")
        self._run(backup, "--dbname", self._primary.url, "--pgdata", self.data, *options)

    def promote(self):
        if execute(self.url, "SELECT pg_promote()") != [(True,)]:
            raise TimeoutError("The standby was not promoted.")


class Node(MariaDB):
    """A node on a host of its own. One that is given no peers founds the cluster."""

    def __init__(self, host):
        self._provider = _provider()
        for tool in ("rsync", "lsof"):  # A node that joins is sent its data with these.
            find(tool, package=tool)
        super().__init__()
        self.host = host
        self._peers = []

    @property
    def url(self):
        return super().url.replace("127.0.0.1", self.host.address)

    def _initialise(self):
        super()._initialise()
        with (self.directory / "init.sql").open("a") as script:
            script.write("CREATE USER IF NOT EXISTS root@'%';\nGRANT ALL ON *.* TO root@'%';\n")

    def _spawn(self, *command):
        with self.host.entered():
            super()._spawn(*command)

    def _command(self):
        return [
            *super()._command(),
            f"--bind-address={self.host.address}",
            "--skip-name-resolve",
            "--binlog-format=ROW",
            "--innodb-autoinc-lock-mode=2",
            "--wsrep-on=ON",
            f"--wsrep-provider={self._provider}",
            f"--wsrep-cluster-address=gcomm://{','.join(p.host.address for p in self._peers)}",
            f"--wsrep-node-address={self.host.address}",
            f"--wsrep-node-name={self.host.address}",
        ]

    def stop(self, crash=False):
        if crash and self.process and self.process.poll() is None:
            _kill_with_descendants(self.process.pid)  # It may be sending or receiving data.
        super().stop(crash)

    def status(self, name):
        return execute(self.url, f"SHOW GLOBAL STATUS LIKE 'wsrep_{name}'")[0][1]

    def join(self, peers):
        self._peers = peers
        self.start()
        until(lambda: self.is_one_of(len(peers) + 1))

    def is_one_of(self, size):
        """Whether it is up to date in a cluster of this size."""
        with suppress(pymysql.OperationalError):  # It may be catching up.
            return (self.status("local_state_comment"), self.status("cluster_size")) == (
                "Synced",
                str(size),
            )
        return False

    def catch_up(self):
        """Wait until it has applied all that the cluster has committed."""
        with closing(connect(self.url)) as connection, connection.cursor() as cursor:
            cursor.execute("SET wsrep_sync_wait = 1")
            cursor.execute("BEGIN")

    def recover(self):
        """Find how far it got before a crash, so that it is sent only what it missed."""
        self._run(*self._command(), "--wsrep-recover")
        position = re.findall(r"Recovered position: (\S+)", self.log.read_text())[-1]
        self.options = [f"--wsrep-start-position={position}"]


def _provider():
    for path in Path("/usr").glob("lib*/galera*/libgalera_smm.so"):
        return path
    raise NotInstalled("Galera is not installed: apt-get install galera-4")


def _kill_with_descendants(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # So that it starts no more.
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                    _kill_with_descendants(int(stat.parent.name))
        os.kill(pid, signal.SIGKILL)
