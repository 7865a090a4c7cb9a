//! An `sshd` on loopback, which admits the user who runs the benchmark.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use brine_harness::{Fleet, Outcome, spawn_tied, wait_until};
use nix::unistd::{User, getuid};
use serde_json::json;

const SSHD: &str = "/usr/sbin/sshd";

/// Dropping this stops it.
pub(crate) struct Sshd {
    address: SocketAddr,
    process: Child,
}

impl Sshd {
    /// `None` if OpenSSH's server is not installed.
    pub(crate) fn start(fleet: &Fleet) -> Option<Self> {
        Path::new(SSHD).exists().then_some(())?;
        if getuid().is_root() {
            fs::create_dir_all("/run/sshd").expect("the directory is created");
        }
        let (dir, address) = (fleet.dir().display(), fleet.free_address());
        for key in ["host_key", "key"] {
            let mut keygen = Command::new("ssh-keygen");
            keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(fleet.dir().join(key));
            Outcome::of(&mut keygen).ok();
        }
        let config = format!(
            "ListenAddress {address}\nHostKey {dir}/host_key\nAuthorizedKeysFile {dir}/key.pub\n\
             PidFile none\nStrictModes no\nUsePAM no\nPermitRootLogin yes\nPermitUserRC no\n\
             SetEnv HOME={dir}\nSubsystem sftp internal-sftp\n"
        );
        let mut command = Command::new(SSHD);
        command.arg("-Df").arg(fleet.write("sshd_config", config));
        command.arg("-E").arg(fleet.dir().join("sshd.log"));
        let process = spawn_tied(command);
        wait_until("sshd to listen", || TcpStream::connect(address).is_ok());
        Some(Self { address, process })
    }

    /// Writes a roster with one host, which both Brine and Salt read.
    pub(crate) fn roster(&self, fleet: &Fleet, id: &str) -> PathBuf {
        let (ip, port) = (self.address.ip(), self.address.port());
        let key = fs::read_to_string(fleet.dir().join("host_key.pub")).expect("it was generated");
        let known_hosts = fleet.write("known_hosts", format!("[{ip}]:{port} {key}"));
        let user = User::from_uid(getuid()).ok().flatten().expect("this user has a name");
        let host = json!({
            "host": ip, "port": port, "user": user.name, "priv": fleet.dir().join("key"),
            "identities_only": true, "thin_dir": fleet.dir().join("thin"),
            "ssh_options": [format!("UserKnownHostsFile={}", known_hosts.display())],
        });
        fleet.write("roster", json!({id: host}).to_string())
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
