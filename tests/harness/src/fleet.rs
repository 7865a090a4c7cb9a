//! Creates the masters and minions of one test.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Daemon, Master, Minion, previous_release, wait_until_formed};

/// Has its own temporary directory and loopback address, so fleets never interfere and a restarted
/// master finds its port free. Declare it before its daemons, so that it outlives them.
pub struct Fleet {
    dir: TempDir,
    host: Ipv4Addr,
    next_port: AtomicU16,
    memory_cap: Option<u64>,
}

impl Default for Fleet {
    fn default() -> Self {
        Self::new()
    }
}

impl Fleet {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new()
            .prefix("brine-")
            .tempdir()
            .expect("a temporary directory is created");
        let [a, b, c] = brine_wire::random().map(|byte| byte % 254 + 1);
        Self {
            dir,
            host: Ipv4Addr::new(127, a, b, c),
            next_port: AtomicU16::new(24_506),
            memory_cap: None,
        }
    }

    /// A fleet whose daemons and clients are each limited to `bytes` of memory.
    pub fn with_memory_cap(bytes: u64) -> Self {
        Self { memory_cap: Some(bytes), ..Self::new() }
    }

    /// A fleet whose paths and addresses are the same in every run. The caller must ensure that
    /// only one exists at a time.
    pub fn fixed(name: &str, host: Ipv4Addr) -> Self {
        let _ = std::fs::remove_dir_all(Path::new("/tmp").join(name));
        let dir = tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in("/tmp");
        Self { dir: dir.expect("a temporary directory is created"), host, ..Self::new() }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// An address that nothing in the fleet listens on yet.
    pub fn free_address(&self) -> SocketAddr {
        (self.host, self.next_port.fetch_add(1, Ordering::Relaxed)).into()
    }

    /// Writes a file atomically in the fleet's directory, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, temp) = (self.dir().join(name), self.dir().join(format!("{name}.draft")));
        std::fs::write(&temp, content)
            .and_then(|()| std::fs::rename(temp, &path))
            .expect("the file is written");
        path
    }

    /// Configures a master without starting it. It accepts every key unless `settings` say
    /// otherwise.
    pub fn prepare_master(&self, id: &str, settings: Value) -> Master {
        let base = json!({"id": id, "interface": self.host, "ret_port": self.free_address().port(), "auto_accept": true});
        Master(self.daemon("master", base, settings))
    }

    #[track_caller]
    pub fn master(&self, id: &str, settings: Value) -> Master {
        let mut master = self.prepare_master(id, settings);
        master.start();
        master
    }

    /// Configures masters `m1`, `m2`... as each other's peers, without starting them.
    pub fn prepare_cluster<const N: usize>(&self, settings: Value) -> [Master; N] {
        let peers: [_; N] = std::array::from_fn(|_| self.free_address());
        let secret = brine_wire::StoreId(brine_wire::random()).to_string();
        std::array::from_fn(|n| {
            let cluster = json!({
                "cluster_id": "fleet", "cluster_secret": secret,
                "cluster_pool_port": peers[n].port(), "cluster_peers": peers[..],
            });
            let mut master = self.prepare_master(&format!("m{}", n + 1), cluster);
            master.configure(settings.clone());
            master
        })
    }

    /// Starts a cluster and waits until every master is ready.
    #[track_caller]
    pub fn cluster<const N: usize>(&self, settings: Value) -> [Master; N] {
        let mut masters = self.prepare_cluster(settings);
        masters.iter_mut().for_each(|master| master.start());
        for master in &masters {
            master.wait_for_answer(&["cluster.members"], |members| {
                members["ready"] == true && members["planned"] == N
            });
        }
        masters
    }

    /// Like [`cluster`](Self::cluster), with the last release. Skips the test if that is not built.
    #[track_caller]
    pub fn previous_cluster<const N: usize>(&self, settings: Value) -> Option<[Master; N]> {
        previous_release()?;
        let mut masters = self.prepare_cluster(settings);
        for master in &mut masters {
            master.use_previous_release(true);
            master.start();
        }
        wait_until_formed(&masters.each_ref());
        Some(masters)
    }

    /// Configures a minion of these masters without starting it.
    pub fn prepare_minion(&self, id: &str, masters: &[&Master], settings: Value) -> Minion {
        let mut addresses: Vec<_> = masters.iter().map(|master| master.address()).collect();
        if addresses.is_empty() {
            addresses.push(self.free_address());
        }
        Minion(self.daemon("minion", json!({"id": id, "master": addresses}), settings))
    }

    /// Starts a minion and waits until each of its masters has its grains.
    #[track_caller]
    pub fn minion(&self, id: &str, masters: &[&Master], settings: Value) -> Minion {
        let mut minion = self.prepare_minion(id, masters, settings);
        minion.start();
        for master in masters {
            master.wait_for_answer(
                &["resource.show_grains", "minion", &json!(id).to_string()],
                Value::is_object,
            );
        }
        minion
    }

    fn daemon(&self, role: &'static str, base: Value, settings: Value) -> Daemon {
        let name =
            base["id"].as_str().unwrap_or(role).replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let name: String = name.chars().take(40).collect();
        let mut dirs = (1..)
            .map(|n| self.dir().join(if n == 1 { name.clone() } else { format!("{name}.{n}") }));
        let mut daemon = Daemon::new(
            role,
            dirs.find(|dir| !dir.exists()).expect("the names never run out"),
            base,
        );
        daemon.memory_cap = self.memory_cap;
        daemon.configure(settings);
        daemon
    }
}
